"""The output folder, its shards, and the receipts that let a run resume."""
