"""The benchmark's three loaders must do the same work, or its ratios mean nothing."""

import json
from argparse import Namespace

import benchmark
import numpy as np
import pytest
import torch
from benchmarks import corpus, peers, timing, with_lhotse, with_streamload, with_webdataset
from benchmarks.workloads import PACK, WORKLOADS

CLIPS = 16


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmark")


def epochs(name, work):
    """For each of the three loaders, the samples of one epoch without padding, from the shortest to the longest."""
    workload = WORKLOADS[name]
    folder = corpus.build(Namespace(work=work, manifest=None, speech=None, clips=CLIPS), workload.corpus)
    sets = {
        with_streamload: corpus.shards(folder, workload.stored),
        with_lhotse: peers.shards("lhotse", folder, workload.stored),
        with_webdataset: peers.shards("webdataset", folder, workload.stored),
    }
    for module, shards in sets.items():
        build, tensors = module.pipeline(shards, workload, None)
        samples = []
        for data, lengths in map(tensors, build()):
            if name == "tokens":
                assert len(data) <= PACK and data.dtype == torch.int64
                samples += data.split(lengths.tolist())
            else:
                samples += list(data) if name == "whisper" else [row[:n] for row, n in zip(data, lengths)]
        assert len(samples) == len(corpus.rows(folder))
        yield sorted((sample.numpy() for sample in samples), key=lambda sample: (len(sample), sample.sum()))


@pytest.mark.parametrize(
    ("name", "tolerance"), [("tokens", 0), ("whisper", 1e-4), ("opus", 1e-2), ("opus48", 0.3), ("mp3", 0.1)]
)
def test_the_loaders_give_the_same_samples(name, tolerance, work):
    """The tolerance is on the mean difference. Lhotse has another resampler, and Opus decodes straight to 16 kHz."""
    ours, *others = epochs(name, work)
    for theirs in others:
        for mine, other in zip(ours, theirs):
            assert mine.shape == other.shape and np.abs(mine - other).mean() <= tolerance


def test_a_quick_run_of_the_corpora_in_place(work, monkeypatch):
    """The suite itself checks that each loader gives the whole corpus. One process saves the imports of each trial."""
    monkeypatch.setattr(timing, "isolated", lambda function, *arguments, with_torch=False: function(*arguments))
    benchmark.main([str(work), "in_place", "--quick"])
    rows = json.loads((work / "quick/in_place.json").read_text())
    assert len([row for row in rows if row.get("x real time", 0) > 0]) == 8
    assert [row["Corpus"] for row in rows if row.get("index, s", 0) > 0] == ["loose files", "Snappy parquet", "Arrow"]
