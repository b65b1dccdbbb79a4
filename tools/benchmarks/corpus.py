"""The corpora that speed is measured on, and their shards."""

import json

import numpy as np
import soundfile
import soxr

import streamload

RATE = 16000
BUDGET = 600.0
STORED = {
    "flac": {"audio": "flac"},
    "wav": {"audio": "wav"},
    "lilcom": {"audio": "none", "features": "fbank"},
    "float16": {"audio": "none", "features": "fbank", "feature_codec": "float16"},
    "mp3": {},
    "opus": {},
    "codes": {},
}
# The clips of each corpus, as a multiple of --clips. Dear workloads get fewer, so that the suite stays short.
SIZES = {"long": 1, "short": 4.75, "half": 1 / 2, "mp3": 1 / 3, "opus": 1 / 3, "opus48": 1 / 6, "tokens": 10}
# libsndfile takes a bit rate as a level. These give 64 kbit/s, as in Common Voice, 28 and 96 kbit/s.
LOSSY = {
    "mp3": {"samplerate": 48000, "format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.88},
    "opus": {"samplerate": RATE, "format": "OGG", "subtype": "OPUS", "compression_level": 0.912},
    "opus48": {"samplerate": 48000, "format": "OGG", "subtype": "OPUS", "compression_level": 0.832},
}
TOKEN_RATE, CODEBOOKS, CODEBOOK_SIZE = 75, 8, 1024  # as in EnCodec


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
    folder = args.work / ("own" if args.manifest else "") / profile
    if (folder / "manifest.jsonl").exists():
        return folder
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    count = round(args.clips * SIZES[profile])
    if profile in ("long", "short"):
        made = _own_rows(args.manifest) if args.manifest else _cut_clips(args, profile, count, folder)
    elif profile == "tokens":
        lengths = durations(count, "long", np.random.default_rng(0))
        made = (_row(number, int(seconds * TOKEN_RATE) / TOKEN_RATE) for number, seconds in enumerate(lengths))
    else:
        clips = rows(build(args))
        made = clips[: round(len(clips) * SIZES[profile])]
        if profile in LOSSY:
            made = (_encoded(row, profile, folder) for row in made)
    _write_manifest(folder, made)
    return folder


def _write_manifest(folder, made):
    (folder / "manifest.jsonl").write_text("".join([json.dumps(row) + "\n" for row in made]))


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


def _cut_clips(args, profile, count, folder):
    rng, pool = np.random.default_rng(0), speech(args)
    for number, seconds in enumerate(durations(count, profile, rng)):
        frames, path = int(seconds * RATE), folder / "audio" / f"utt{number:06d}.flac"
        start = rng.integers(len(pool) - frames)
        soundfile.write(path, pool[start : start + frames], RATE)
        yield _row(number, frames / RATE) | {"audio_filepath": str(path)}


def _row(number, seconds):
    return {"id": f"utt{number:06d}", "duration": seconds, "text": " ".join(["SOME", "WORDS"] * int(seconds + 1))}


def _encoded(row, profile, folder):
    path, options = folder / "audio" / f"{row['id']}.{profile.removesuffix('48')}", LOSSY[profile]
    audio = soxr.resample(*soundfile.read(row["audio_filepath"], dtype="float32"), options["samplerate"])
    if profile == "opus48":  # a second microphone, further away
        audio = np.stack([audio, 0.6 * np.roll(audio, 20)], axis=1)
    soundfile.write(path, audio, **options)
    return row | {"audio_filepath": str(path)}


def codes(row):
    """The codec tokens of a row of the tokens corpus: (frames, codebooks) int64, the same at each call."""
    rng = np.random.default_rng(int(row["id"].removeprefix("utt")))
    return rng.integers(CODEBOOK_SIZE, size=(round(row["duration"] * TOKEN_RATE), CODEBOOKS))


def build_banks(work):
    """The folders of the noises and of the room responses: WAV files as in MUSAN, where music lasts minutes."""
    rng, decay = np.random.default_rng(0), np.exp(-np.arange(RATE) / 2000)
    sounds = {
        "noises": (rng.normal(0, 0.05, RATE * seconds) for seconds in (10, 30, 240) * 4),
        "responses": (rng.normal(0, 0.2, RATE) * decay for _ in range(200)),
    }
    for name, bank in sounds.items():
        if not (work / name / "manifest.jsonl").exists():
            (work / name / "audio").mkdir(parents=True, exist_ok=True)
            made = []
            for number, sound in enumerate(bank):
                soundfile.write(path := work / name / "audio" / f"{name}{number}.wav", sound, RATE)
                made.append({"id": path.stem, "audio_filepath": str(path), "duration": len(sound) / RATE})
            _write_manifest(work / name, made)
        shards(work / name, "wav")
    return work / "noises", work / "responses"


def rows(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def shards(folder, stored):
    out, source = folder / f"streamload-{stored}", folder / "manifest.jsonl"
    if not (out / "manifest.json").exists():
        if stored == "codes":
            source = (
                {"id": row["id"], "text": row["text"], "codes": streamload.Array(codes(row), rate=TOKEN_RATE)}
                for row in rows(folder)
            )
        streamload.convert(source, out, **STORED[stored])
    return out
