"""A loader's place in the data, and its saved form. Start at progress.py."""
