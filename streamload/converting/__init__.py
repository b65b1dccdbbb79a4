"""Making and checking shard sets: `convert`, `index`, `relabel`, `verify`, and their job pool."""
