"""One module for each suite of tools/benchmark.py, and what they share."""
