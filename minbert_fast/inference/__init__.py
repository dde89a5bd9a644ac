"""Using a trained model: predictions, scores, vectors and export. None of it needs DeepSpeed."""
