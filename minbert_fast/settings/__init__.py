"""A config: its schema, how it is loaded, and the default recipe."""
