"""Adapters for other projects' training loops."""
