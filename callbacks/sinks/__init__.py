"""Callbacks that write rows somewhere."""
