"""Callbacks that change what others have logged."""
