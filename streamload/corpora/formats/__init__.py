"""A reader for each outside format."""
