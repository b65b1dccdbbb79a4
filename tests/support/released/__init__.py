"""The runs, sets and names that pin each release, and how they were recorded."""
