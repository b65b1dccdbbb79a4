"""Lhotse Shar and WebDataset, each set up as a careful user would: 2 workers, padded batches of at most 600 s."""

import io
import json
import shutil
import time
from pathlib import Path

import lhotse
import lilcom
import numpy as np
import soundfile
import torch
import webdataset
from lhotse import dataset as strategies
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.corpus import BUDGET, RATE, rows
from benchmarks.timing import drain


def convert_lhotse(corpus, stored, out):
    began, cuts = time.perf_counter(), []
    for row in rows(corpus):
        cut = lhotse.Recording.from_file(row["audio_filepath"], row["id"]).to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=row["text"])]
        cuts.append(cut)
    cuts, fields, scratch = lhotse.CutSet.from_cuts(cuts), {"recording": stored}, corpus / "lhotse-features"
    if stored == "lilcom":
        cuts = cuts.compute_and_store_features(
            lhotse.Fbank(), scratch, num_jobs=2, storage_type=lhotse.LilcomChunkyWriter
        )
        cuts, fields = cuts.drop_recordings(), {"features": "lilcom"}
    cuts.to_shar(out, fields=fields, shard_size=len(cuts) // 8, num_jobs=2)
    seconds = time.perf_counter() - began
    shutil.rmtree(scratch, ignore_errors=True)
    return {"seconds": seconds}


def convert_webdataset(corpus, stored, out):
    everything, fbank = rows(corpus), lhotse.Fbank()
    with webdataset.ShardWriter(str(out / "%06d.tar"), maxcount=len(everything) // 8, verbose=0) as sink:
        for row in everything:
            path = Path(row["audio_filepath"])
            if stored == "lilcom":
                payload = lilcom.compress(fbank.extract(*soundfile.read(path, dtype="float32")), -5)
            elif path.suffix == f".{stored}":
                payload = path.read_bytes()
            else:
                soundfile.write(buffer := io.BytesIO(), *soundfile.read(path, dtype="int16"), format=stored)
                payload = buffer.getvalue()
            sink.write({"__key__": row["id"], stored: payload, "json": {key: row[key] for key in ("text", "duration")}})


def shards(peer, corpus, stored):
    out = corpus / f"{peer}-{stored}"
    if not out.exists():
        (unfinished := out.with_suffix(".unfinished")).mkdir(exist_ok=True)
        {"lhotse": convert_lhotse, "webdataset": convert_webdataset}[peer](corpus, stored, unfinished)
        unfinished.rename(out)
    return out


class LhotseBatches(torch.utils.data.Dataset):
    def __init__(self, inputs):
        self.inputs = inputs

    def __getitem__(self, cuts):
        return *self.inputs(cuts)[:2], [cut.supervisions[0].text for cut in cuts]


def duration_bins(seconds, count=30):
    """Given up front, as Lhotse's docs advise."""
    ordered = np.sort(seconds)
    return ordered[np.searchsorted(np.cumsum(ordered), np.linspace(0, ordered.sum(), count + 1)[1:-1])].tolist()


def load_lhotse(out, stored, fbank):
    def build():
        cuts = lhotse.CutSet.from_shar(in_dir=out, shuffle_shards=True, split_for_dataloading=True)
        bins = duration_bins([row["duration"] for row in rows(out.parent)])
        sampler = strategies.DynamicBucketingSampler(
            cuts, max_duration=BUDGET, shuffle=True, duration_bins=bins, buffer_size=4000, rank=0, world_size=1
        )
        inputs = strategies.PrecomputedFeatures() if stored == "lilcom" else strategies.AudioSamples()
        batches = LhotseBatches(strategies.OnTheFlyFeatures(lhotse.Fbank()) if fbank else inputs)
        dataset, start = (
            strategies.IterableDatasetWrapper(batches, sampler),
            strategies.make_worker_init_fn(0, 1, seed=0),
        )
        return DataLoader(dataset, batch_size=None, num_workers=2, worker_init_fn=start)

    return drain(build, lambda batch: batch[:2])


def load_webdataset(out, stored, fbank):
    """Shuffle and sort encoded samples, and decode once a batch is chosen."""
    extractor = lhotse.Fbank()

    def decode(sample):
        if stored == "lilcom":
            return torch.from_numpy(lilcom.decompress(sample["lilcom"])).float()
        audio = soundfile.read(io.BytesIO(sample[stored]), dtype="float32")[0]
        return torch.from_numpy(extractor.extract(audio, RATE) if fbank else audio)

    def collate(batch):
        items = [decode(sample) for sample in batch]
        lengths = torch.tensor([len(item) for item in items])
        return pad_sequence(items, batch_first=True), lengths, [sample["json"]["text"] for sample in batch]

    def batches(pools):
        for pool in pools:
            batch = []
            for sample in sorted(
                ({**s, "json": json.loads(s["json"])} for s in pool), key=lambda s: s["json"]["duration"]
            ):
                if (len(batch) + 1) * sample["json"]["duration"] > BUDGET:
                    yield collate(batch)
                    batch = []
                batch.append(sample)
            yield collate(batch)

    def build():
        source = webdataset.WebDataset(sorted(map(str, out.glob("*.tar"))), shardshuffle=100)
        return DataLoader(source.shuffle(1000).listed(2000).compose(batches), batch_size=None, num_workers=2)

    return drain(build, lambda batch: batch[:2])
