"""From a record of a corpus to the sample that a shard stores. Start at prepare.py."""
