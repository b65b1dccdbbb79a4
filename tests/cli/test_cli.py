import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from support.processes import cli
from support.sets import RATE, lengths, loader, make_corpus, signal, write_manifest

import streamload


def test_help_convert_and_inspect_do_not_import_torch(shards, tmp_path):
    for arguments in (["--help"], ["inspect", shards], ["convert", make_corpus(tmp_path, [0.2]), tmp_path / "out"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "streamload", *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0 and "streamload.cli" in done.stderr and "torch" not in done.stderr


def test_convert_shows_progress_and_a_summary(tmp_path):
    done = cli("convert", make_corpus(tmp_path, [0.5, 1.5]), tmp_path / "out", "--audio", "flac", "--sample-rate", 8000)
    assert "x real time" in done.stderr and "2 samples, 2.0 s" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "absent.jsonl", "out"], "absent.jsonl"),
        (["convert", "absent.jsonl", "out", "--audio", "mp3"], "audio must be one of"),
        (["convert", "absent.jsonl", "out", "--part", "1"], "I/N"),
        (["inspect", "."], "not a finished shard set"),
    ],
)
def test_errors_are_one_line(tmp_path, arguments, message):
    done = cli(*arguments, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and message in done.stderr
    assert len(done.stderr.splitlines()) == 1 and not list(tmp_path.iterdir())


def test_inspect_counts_and_shows_a_sample(shards, tmp_path):
    facts = json.loads(cli("inspect", shards, "--json").stdout)
    assert (facts["samples"], facts["speakers"], facts["sample_rates"]) == (200, 5, [RATE])
    assert (
        facts["hours"] == pytest.approx(sum(lengths(200)) / 3600)
        and sum(b["samples"] for b in facts["histogram"]) == 200
    )
    sample = json.loads(cli("inspect", shards, "--id", "utt0008", "--save-audio", tmp_path / "a.wav", "--json").stdout)
    assert (sample["text"], sample["duration"]) == ("word word", lengths(9)[8])
    assert np.array_equal(soundfile.read(tmp_path / "a.wav")[0], signal("utt0008", lengths(9)[8]))
    assert "no sample 'nobody'" in cli("inspect", shards, "--id", "nobody").stderr


def test_a_corpus_s_text_stays_text(tmp_path):
    make_corpus(tmp_path, [0.5])
    text = "[bold]$\\frac{a$ \x1b[2J 语音"
    source = write_manifest(tmp_path / "m.jsonl", [{"id": "a", "audio_filepath": "utt0000.wav", "text": text}])
    streamload.convert(source, tmp_path / "out")
    done = cli("inspect", tmp_path / "out", "--id", "a", "--picture", tmp_path / "a.png")
    assert text.replace("\x1b", "\\x1b") in done.stdout and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_plan_matches_a_real_run(shards):
    facts = json.loads(cli("plan", shards, "--max-duration", 5, "--ranks", 3, "--workers", 2, "--json").stdout)
    ranks = [loader(shards, 2, max_duration=5, rank=rank, world_size=3) for rank in range(3)]
    batches = [list(rank) for rank in ranks]
    audio = [rank.stats()["audio_seconds"] for rank in ranks]
    assert facts["steps"] == list(map(len, batches)) and facts["samples"] == 200
    assert facts["padding"] == pytest.approx(
        1 - sum(audio) * RATE / sum(b["audio"].numel() for r in batches for b in r)
    )
    assert facts["audio_imbalance"] == pytest.approx(max(audio) / np.mean(audio) - 1)


def test_bench_names_the_bottleneck(shards):
    facts = json.loads(
        cli("bench", shards, "--max-duration", 5, "--workers", "1,2", "--features", "fbank", "--json").stdout
    )
    assert [(run["workers"], run["stats"]["samples"]) for run in facts["runs"]] == [(1, 200), (2, 200)]
    chosen = facts["runs"][facts["workers"] - 1]["stats"]
    stages = ("plan", "read", "decode", "features", "transforms")
    assert facts["bottleneck"] == max(stages, key=lambda stage: chosen[f"{stage}_seconds"])
    assert f"num_workers={facts['workers']}" in facts["advice"]
