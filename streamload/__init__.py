"""Stream speech corpora into PyTorch training."""
