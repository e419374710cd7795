"""Labelled texts: the files that they come in, and their tokens."""
