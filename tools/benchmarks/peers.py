"""The peers' own shards, with the same payloads as streamload's, and the steps that both peers' pipelines share."""

import io
import json
import math
import shutil
import time
from pathlib import Path

import lhotse
import lilcom
import numpy as np
import soundfile
import torch
import webdataset
from lhotse.shar import JsonlShardWriter, SharWriter, TarWriter
from lhotse.shar.utils import to_shar_placeholder

from benchmarks.corpus import LOSSY, RATE, codes, rows
from benchmarks.workloads import PACK

SHARDS = 8  # so that two workers get four each


def convert_lhotse(corpus, stored, out):
    began = time.perf_counter()
    cuts = [_cut(row, lhotse.Recording.from_file(row["audio_filepath"], row["id"])) for row in rows(corpus)]
    cuts, fields, scratch = lhotse.CutSet.from_cuts(cuts), {"recording": stored}, corpus / "lhotse-features"
    if stored == "lilcom":
        cuts = cuts.compute_and_store_features(
            lhotse.Fbank(), scratch, num_jobs=2, storage_type=lhotse.LilcomChunkyWriter
        )
        cuts, fields = cuts.drop_recordings(), {"features": "lilcom"}
    cuts.to_shar(out, fields=fields, shard_size=_shard_size(cuts), num_jobs=2)
    seconds = time.perf_counter() - began
    shutil.rmtree(scratch, ignore_errors=True)
    return {"seconds": seconds}


def _copy_to_shar(corpus, stored, out):
    """Store lossy files as they are. `to_shar` would encode them again, at a bit rate of its own."""
    everything = rows(corpus)
    with (
        JsonlShardWriter(f"{out}/cuts.%06d.jsonl.gz", _shard_size(everything)) as cuts,
        TarWriter(f"{out}/recording.%06d.tar", _shard_size(everything)) as tars,
    ):
        for row in everything:
            path = Path(row["audio_filepath"])
            info = soundfile.info(path)
            sources = [lhotse.AudioSource("file", list(range(info.channels)), str(path))]
            recording = lhotse.Recording(row["id"], sources, info.samplerate, info.frames, info.duration)
            recording = to_shar_placeholder(recording)
            tars.write(f"{row['id']}.{stored}", io.BytesIO(path.read_bytes()))
            tars.write(f"{row['id']}.json", io.BytesIO(json.dumps(recording.to_dict()).encode()), count=False)
            cuts.write(_cut(row, recording))


def _tokens_to_shar(corpus, stored, out):
    everything = rows(corpus)
    with SharWriter(out, fields={"codes": "numpy"}, shard_size=_shard_size(everything)) as writer:
        for row in everything:
            writer.write(_cut(row).attach_tensor("codes", codes(row).astype(np.int16)))


def _cut(row, recording=None):
    supervision = lhotse.SupervisionSegment(row["id"], row["id"], 0, row["duration"], text=row["text"])
    if recording and recording.num_channels > 1:
        return lhotse.MultiCut(row["id"], 0, row["duration"], recording.channel_ids, [supervision], recording=recording)
    return lhotse.MonoCut(row["id"], 0, row["duration"], 0, [supervision], recording=recording)


def _shard_size(samples):
    return math.ceil(len(samples) / SHARDS)


def convert_webdataset(corpus, stored, out):
    everything, fbank = rows(corpus), lhotse.Fbank()
    with webdataset.ShardWriter(str(out / "%06d.tar"), maxcount=_shard_size(everything), verbose=0) as sink:
        for row in everything:
            path = Path(row.get("audio_filepath", ""))
            if stored == "codes":
                np.save(buffer := io.BytesIO(), codes(row).astype(np.int16))
                payload = buffer.getvalue()
            elif stored == "lilcom":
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
        to_shar = _copy_to_shar if stored in LOSSY else _tokens_to_shar if stored == "codes" else convert_lhotse
        (to_shar if peer == "lhotse" else convert_webdataset)(corpus, stored, unfinished)
        unfinished.rename(out)
    return out


def loose_cuts(corpus):
    """Lhotse's manifest of the corpus's own files."""
    if not (out := corpus / "cuts.jsonl.gz").exists():
        cuts = [_cut(row, lhotse.Recording.from_file(row["audio_filepath"], row["id"])) for row in rows(corpus)]
        lhotse.CutSet.from_cuts(cuts).to_file(out)
    return out


def duration_bins(seconds, count=30):
    """Given up front, as Lhotse's docs advise."""
    ordered = np.sort(seconds)
    return ordered[np.searchsorted(np.cumsum(ordered), np.linspace(0, ordered.sum(), count + 1)[1:-1])].tolist()


def whisper_extractor():
    """A function from clips to (B, 3000, 80) features and their lengths, by transformers' extractor."""
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    def extract(clips):
        # One clip at a time stays in the processor's cache, and is faster than one call for the batch.
        mels = [extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features[0] for clip in clips]
        return torch.stack(mels).mT, torch.tensor([len(clip) // extractor.hop_length for clip in clips])

    return extract


def greedy_packs(samples):
    """Join (tokens, text) pairs in their order, and close a pack when the next does not fit."""
    pack, used = [], 0
    for tokens, text in samples:
        if used + len(tokens) > PACK:
            yield _joined(pack)
            pack, used = [], 0
        pack.append((tokens, text))
        used += len(tokens)
    if pack:
        yield _joined(pack)


def _joined(pack):
    """The lengths stay a numpy array, since each tensor from a worker costs a file of shared memory."""
    tokens, texts = zip(*pack)
    return torch.from_numpy(np.concatenate(tokens, dtype=np.int64)), np.array([len(t) for t in tokens]), texts
