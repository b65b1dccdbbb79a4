"""Applying a dataset's options to an index: which rows are kept, and how long they will be."""
