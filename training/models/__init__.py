"""Building a config's model: its architecture, and then the edits to it."""
