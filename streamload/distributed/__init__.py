"""Keeping ranks with unequal batch counts in step."""
