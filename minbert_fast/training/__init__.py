"""Settings, the DeepSpeed engine, the loop and checkpoints."""
