"""The multitask model, the parts that kinds share, and the format of `model/`."""
