"""The corpora that speed is measured on, and their shards."""

import json

import numpy as np
import soundfile

import streamload

RATE = 16000
BUDGET = 600.0
STORED = {
    "flac": {"audio": "flac"},
    "wav": {"audio": "wav"},
    "lilcom": {"audio": "none", "features": "fbank"},
    "float16": {"audio": "none", "features": "fbank", "feature_codec": "float16"},
}


def durations(count, profile, rng):
    """`long` is like ASR data (mean about 8 s, tail to 30 s); `short` is like commands (0.5 to 3 s)."""
    if profile == "short":
        return rng.uniform(0.5, 3.0, count)
    drawn = rng.lognormal(np.log(7.0), 0.65, count * 2)
    return drawn[(drawn >= 1) & (drawn <= 30)][:count]


def speech(args):
    """At least 90 s of 16-bit samples to cut clips from."""
    if args.speech:
        pool = np.concatenate([soundfile.read(path, dtype="int16")[0] for path in sorted(args.speech.iterdir())])
        return np.tile(pool, -(-90 * RATE // len(pool)))
    noise = np.convolve(np.random.default_rng(0).normal(0, 300, 90 * RATE), np.hanning(12), "same")
    return (noise * np.sin(np.arange(len(noise)) / 1500)).astype(np.int16)


def build(args, profile="long"):
    """The folder of a corpus, with its manifest.jsonl."""
    folder = args.work / ("own" if args.manifest else profile)
    if (folder / "manifest.jsonl").exists():
        return folder
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    rows = _own_rows(args.manifest) if args.manifest else _cut_clips(args, profile, folder)
    (folder / "manifest.jsonl").write_text("".join([json.dumps(row) + "\n" for row in rows]))
    return folder


def _own_rows(manifest):
    for number, line in enumerate(filter(str.strip, manifest.read_text("utf-8-sig").splitlines())):
        row = json.loads(line)
        path = (manifest.parent / row["audio_filepath"]).resolve()
        info = soundfile.info(path)
        if (info.samplerate, info.channels) != (RATE, 1) or row.get("offset"):
            raise SystemExit(f"{path}: the peers' pipelines take whole 16 kHz mono files; try `streamload bench`")
        yield {
            "id": f"utt{number:06d}",
            "audio_filepath": str(path),
            "duration": info.duration,
            "text": row.get("text", ""),
        }


def _cut_clips(args, profile, folder):
    rng, pool = np.random.default_rng(0), speech(args)
    for number, seconds in enumerate(durations(round(args.clips * (4.75 if profile == "short" else 1)), profile, rng)):
        frames, path = int(seconds * RATE), folder / "audio" / f"utt{number:06d}.flac"
        start = rng.integers(len(pool) - frames)
        soundfile.write(path, pool[start : start + frames], RATE)
        text = " ".join(["SOME", "WORDS"] * int(seconds + 1))
        yield {"id": path.stem, "audio_filepath": str(path), "duration": frames / RATE, "text": text}


def rows(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def shards(folder, stored):
    out = folder / f"streamload-{stored}"
    if not (out / "manifest.json").exists():
        streamload.convert(folder / "manifest.jsonl", out, **STORED[stored])
    return out
