"""Pooling, heads, losses, metrics and the multitask model."""
