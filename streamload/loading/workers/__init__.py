"""The worker processes, and how their batches reach the training process."""
