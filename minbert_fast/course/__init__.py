"""The three tasks of Stanford's CS224N, on which the two reports were written."""
