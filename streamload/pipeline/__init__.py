"""What a worker does: plan, read, decode, transform, extract, collate. Start at worker.py."""
