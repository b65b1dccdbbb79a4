"""Shard sets, whose batches are planned on their indexes. Start at feed.py."""
