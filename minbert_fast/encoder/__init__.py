"""Packed BERT, and its transformers face."""
