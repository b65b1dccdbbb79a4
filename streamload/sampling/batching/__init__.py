"""Cutting a window into batches that fit the budget."""
