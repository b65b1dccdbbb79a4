"""WebDataset for each workload, set up as a careful user would.

Samples are shuffled and sorted while they are still encoded, and are decoded once their batch is chosen. WebDataset
has no audio processing, so that is written here with soundfile, soxr, scipy and Lhotse's fbank.
"""

import io
import json
import math

import lhotse
import lilcom
import numpy as np
import scipy.signal
import soundfile
import soxr
import torch
import webdataset
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks import workloads
from benchmarks.corpus import BUDGET, RATE, rows
from benchmarks.peers import greedy_packs, whisper_extractor


def pipeline(shards, workload, banks):
    """A function that builds the loader, and one that gives a batch's data and lengths."""
    if workload.stored == "codes":
        stage = _packs
    elif workload.features == "whisper":
        stage = _whisper_batches()
    else:
        stage = _padded_batches(workload, banks)

    def build():
        source = webdataset.WebDataset(sorted(map(str, shards.glob("*.tar"))), shardshuffle=100).shuffle(1000)
        return DataLoader(source.compose(stage), batch_size=None, num_workers=2, collate_fn=tuple)

    return build, lambda batch: batch[:2]


def _packs(samples):
    return greedy_packs((np.load(io.BytesIO(s["codes"])), json.loads(s["json"])["text"]) for s in samples)


def _whisper_batches():
    extract = whisper_extractor()

    def stage(samples):
        for batch in webdataset.filters.batched(workloads.WHISPER_BATCH, collation_fn=None)(samples):
            clips = [soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")[0] for sample in batch]
            yield *extract(clips), [json.loads(sample["json"])["text"] for sample in batch]

    return stage


def _padded_batches(workload, banks):
    fbank = lhotse.Fbank()
    augment = Augmentation(*banks) if workload.augmented else None

    def decode(payload):
        if workload.stored == "lilcom":
            return lilcom.decompress(payload).astype(np.float32, copy=False)
        audio, rate = soundfile.read(io.BytesIO(payload), dtype="float32")
        if workload.is_stereo:
            audio = (audio[:, 0] + audio[:, 1]) / 2
        if rate != RATE:
            audio = soxr.resample(audio, rate, RATE)
        if augment:
            return augment.mask(fbank.extract(augment.change(audio), RATE))
        return fbank.extract(audio, RATE) if workload.features else audio

    def collate(batch):
        items = [torch.from_numpy(decode(sample[workload.stored])) for sample in batch]
        lengths = torch.tensor([len(item) for item in items])
        return pad_sequence(items, batch_first=True), lengths, [sample["json"]["text"] for sample in batch]

    def stage(samples):
        for pool in webdataset.filters.batched(2000, collation_fn=None)(samples):
            labelled, batch = (sample | {"json": json.loads(sample["json"])} for sample in pool), []
            for sample in sorted(labelled, key=lambda sample: sample["json"]["duration"]):
                if batch and (len(batch) + 1) * sample["json"]["duration"] > BUDGET:
                    yield collate(batch)
                    batch = []
                batch.append(sample)
            yield collate(batch)

    return stage


class Augmentation:
    """Speed, reverberation, noise and masks. The responses are in memory, and only a noise's stretch is read."""

    def __init__(self, noises, responses):
        self.noises = rows(noises)
        self.responses = [soundfile.read(row["audio_filepath"], dtype="float32")[0] for row in rows(responses)]
        self.rng = np.random.default_rng(0)

    def change(self, audio):
        if (speed := self.rng.choice(workloads.SPEEDS)) != 1:
            audio = soxr.resample(audio, RATE * speed, RATE)
        if self.rng.random() < workloads.AUGMENTED_SHARE:
            response = self.responses[self.rng.integers(len(self.responses))]
            wet = scipy.signal.fftconvolve(audio, response)[np.abs(response).argmax() :][: len(audio)]
            audio = wet * _gain(wet, audio, 0)
        if self.rng.random() < workloads.AUGMENTED_SHARE:
            row = self.noises[self.rng.integers(len(self.noises))]
            start = self.rng.integers(max(round(row["duration"] * RATE) - len(audio), 0) + 1)
            noise = np.resize(soundfile.read(row["audio_filepath"], len(audio), start, dtype="float32")[0], len(audio))
            audio = audio + noise * _gain(noise, audio, -self.rng.uniform(*workloads.SNR_DB))
        return audio

    def mask(self, features):
        mean, most = features.mean(), workloads.MAX_TIME_SHARE * len(features)
        count = min(workloads.TIME_MASKS, math.ceil(most / workloads.TIME_WIDTH))
        time_width = min(workloads.TIME_WIDTH, int(most / count))
        for view, masks, widest in (
            (features.T, workloads.FREQ_MASKS, workloads.FREQ_WIDTH),
            (features, count, time_width),
        ):
            for width in self.rng.integers(widest + 1, size=masks):
                start = self.rng.integers(len(view) - width + 1)
                view[start : start + width] = mean
        return features


def _gain(signal, reference, db):
    """The factor that brings `signal` to so many decibels above `reference`."""
    return np.float32(np.linalg.norm(reference) / max(np.linalg.norm(signal), 1e-9) * 10 ** (db / 20))
