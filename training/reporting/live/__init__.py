"""The server behind `fitrig watch`."""
