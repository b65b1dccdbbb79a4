"""The shard format: manifest, index, writing, reading and checking."""
