"""The types of which config sections are made, and the files and flags that fill them."""
