"""The shard format: fields, labels, index and manifest, and reading, writing and verifying them."""
