"""Hugging Face's `datasets` for FLAC to fbank, mapped and streaming, set up as a careful user would.

The audio stays encoded until its batch is chosen, by a column of durations. It has no features of its own, so the batch
is decoded with soundfile and given Lhotse's fbank.
"""

import io
import random
from itertools import islice
from pathlib import Path

import datasets
import lhotse
import pyarrow.parquet
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.corpus import BUDGET, rows
from benchmarks.peers import SHARDS

_POOL = 2000  # samples that are sorted together
_ROW_GROUP = 100


def write(corpus):
    """The corpus as `save_to_disk` writes it, and as Snappy parquet, as `datasets` wrote it up to version 4.0."""
    arrow, parquet = corpus / "arrow", corpus / "parquet"
    if not parquet.exists():
        datasets.disable_progress_bars()
        table = pyarrow.Table.from_pylist([_embedded(row) for row in rows(corpus)])
        dataset = datasets.Dataset(table, fingerprint="benchmark").cast_column("audio", datasets.Audio(decode=False))
        dataset.save_to_disk(arrow, num_shards=SHARDS)
        (unfinished := parquet.with_suffix(".unfinished")).mkdir(exist_ok=True)
        for number in range(SHARDS):
            part = dataset.shard(SHARDS, number).with_format("arrow")[:]
            path = unfinished / f"train-{number:05d}-of-{SHARDS:05d}.parquet"
            pyarrow.parquet.write_table(part, path, _ROW_GROUP, dictionary_pagesize_limit=1 << 30)
        unfinished.rename(parquet)
    return arrow, parquet


def _embedded(row):
    path = Path(row.pop("audio_filepath"))
    return row | {"audio": {"bytes": path.read_bytes(), "path": path.name}}


def mapped(folder, workload):
    """A function that builds the loader, and one that gives a batch's data and lengths."""
    collate = _collator()

    def build():
        dataset = datasets.load_from_disk(folder)
        seconds = dataset.data["duration"].to_pylist()
        order = random.Random(0).sample(range(len(seconds)), len(seconds))
        batches = list(_sorted_batches(order, seconds.__getitem__))
        return DataLoader(dataset, batch_sampler=batches, num_workers=2, collate_fn=collate)

    return build, lambda batch: batch[:2]


def streaming(folder, workload):
    collate = _collator()

    def build():
        files = sorted(map(str, folder.glob("*.parquet")))
        dataset = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder.with_name("datasets-cache")))
        # By default the shuffle joins up to ten files into one shard, which would leave a worker idle.
        shuffled = dataset.shuffle(seed=0, max_buffer_input_shards=1)
        return DataLoader(_Bucketed(shuffled), batch_size=None, num_workers=2, collate_fn=collate)

    return build, lambda batch: batch[:2]


class _Bucketed(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return _sorted_batches(self.samples, lambda sample: sample["duration"])


def _sorted_batches(samples, seconds):
    samples = iter(samples)
    while pool := sorted(islice(samples, _POOL), key=seconds):
        batch = []
        for sample in pool:
            if batch and (len(batch) + 1) * seconds(sample) > BUDGET:
                yield batch
                batch = []
            batch.append(sample)
        yield batch


def _collator():
    fbank = lhotse.Fbank()

    def collate(batch):
        clips = (soundfile.read(io.BytesIO(sample["audio"]["bytes"]), dtype="float32") for sample in batch)
        items = [torch.from_numpy(fbank.extract(audio, rate)) for audio, rate in clips]
        lengths = torch.tensor([len(item) for item in items])
        return pad_sequence(items, batch_first=True), lengths, [sample["text"] for sample in batch]

    return collate
