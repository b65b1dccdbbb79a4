"""Shard sets, whose batches are planned on their indexes.

source.py         what the training process holds: the sets' manifests
feed.py           what a worker does with them
run_sources.py    the sets that a run has drawn from, and their quotas under a mix
set_items.py      one set's shards as items for the planner
index_damage.py   what becomes of an index that cannot be read
streams.py        a worker's batches in their order, read ahead window by window
spec_maker.py     from planned items to the stretches that must be decoded
"""
