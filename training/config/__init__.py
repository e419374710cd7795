"""The typed config: its schema, and how files and flags become one."""
