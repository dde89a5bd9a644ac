"""Entities in a text, or a tag for each word."""
