"""Making shard sets: from a corpus, from existing tars, or from another set."""
