"""The words that a text has hidden."""
