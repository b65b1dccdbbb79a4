"""Where samples come from: shard sets, a mix of them, or tars without an index."""
