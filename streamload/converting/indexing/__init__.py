"""What only `index` needs."""
