"""Corpora in columns: parquet, Arrow, and the objects of Hugging Face's `datasets`."""
