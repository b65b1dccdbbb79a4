"""What the training process does: the dataset, the loader, its progress, workers and statistics."""
