"""Prompts that are cut from long recordings: each recording is read once, and the set is as ever."""

import os

import numpy as np
import pytest
import soundfile
from support.formats import encoded, noise, put

import streamload
from streamload import Audio, ShardSet
from streamload.converting.samples.fetch import Fetcher

OPTIONS = {"shard_size": 0.05, "jobs": 1}


@pytest.fixture
def reads(monkeypatch):
    """The names of the recordings that this process reads, once for each time."""
    names, read = [], Fetcher.read

    def noting(self, blob):
        if "talk" in (name := os.path.basename(blob.path)):
            names.append(name)
        return read(self, blob)

    monkeypatch.setattr(Fetcher, "read", noting)
    return names


def rows_with_prompts(folder, suffix):
    talks = [put(folder / f"talk{n}.{suffix}", encoded(noise(n, 3), suffix.upper())) for n in range(2)]
    return [
        {
            "audio": put(folder / f"{n}.wav", encoded(noise(n))),
            "prompt": Audio(talks[n % 2], start=n / 10, end=n / 10 + 0.3, aligned=False),
        }
        for n in range(24)
    ]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".receipts"}


@pytest.mark.parametrize(
    ("write", "suffix"), [(streamload.convert, "flac"), (streamload.convert, "ogg"), (streamload.index, "wav")]
)
def test_each_recording_is_read_once(tmp_path, reads, write, suffix):
    rows = rows_with_prompts(tmp_path, suffix)
    assert write(rows, tmp_path / "set", **OPTIONS | {"shard_size": 0.02}).shards > 3
    assert sorted(reads) == [f"talk0.{suffix}", f"talk1.{suffix}"]
    stored = ShardSet(tmp_path / "set")
    for n, row in enumerate(rows):
        whole, _ = soundfile.read(row["prompt"].source)
        np.testing.assert_allclose(stored[str(n)]["prompt"], whole[1600 * n :][:4800], atol=1e-4)


def test_prompts_are_cut_out_under_whole_recordings_too(tmp_path, reads):
    rows = rows_with_prompts(tmp_path, "flac")
    whole = streamload.convert(rows, tmp_path / "whole", whole_recordings=True, **OPTIONS)
    assert sorted(reads) == ["talk0.flac", "talk1.flac"]
    assert whole.bytes < 1.1 * streamload.convert(rows, tmp_path / "cut", **OPTIONS).bytes
    assert np.array_equal(ShardSet(tmp_path / "whole")["7"]["prompt"], ShardSet(tmp_path / "cut")["7"]["prompt"])


def test_jobs_parts_and_reruns_give_the_same_files(tmp_path, reads):
    rows = rows_with_prompts(tmp_path, "flac")
    streamload.convert(rows, tmp_path / "one", **OPTIONS)
    streamload.convert(rows, tmp_path / "two", **OPTIONS | {"jobs": 2})
    for part in range(2):
        streamload.convert(rows, tmp_path / "parts", part=(part, 2), **OPTIONS)
    streamload.convert(rows, tmp_path / "parts", finish=True, **OPTIONS)
    assert files(tmp_path / "one") == files(tmp_path / "two") == files(tmp_path / "parts")
    reads.clear()
    streamload.convert(rows, tmp_path / "one", **OPTIONS)
    assert not reads


def test_a_faulty_prompt_costs_only_its_sample(tmp_path):
    rows = rows_with_prompts(tmp_path, "flac")
    rows[5]["prompt"] = Audio(tmp_path / "talk0.flac", start=8, end=9, aligned=False)
    assert streamload.convert(rows, tmp_path / "set", on_error="skip", **OPTIONS).samples == 23
    assert "sample 5 of" in (tmp_path / "set/skipped.jsonl").read_text()
