"""The dataset, its workers and the loader."""
