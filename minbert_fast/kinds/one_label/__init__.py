"""What the kinds with one label for each example share."""
