"""What the readers share: text, rows, columns, times and paths."""
