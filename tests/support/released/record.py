"""How the fixtures were made. It adds only what is missing, and runs only with the package of a released commit:

git worktree add RELEASE a3f88ca && PYTHONPATH=RELEASE:tests python tests/support/released/record.py
"""

import contextlib
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

import numpy as np
import soundfile

import streamload
from support.released import interface, scenarios_v2
from support.released.scenarios_v1 import MEETINGS, SECOND, V1, batches_of, first_state, run_leg, scenarios
from support.released.scenarios_v2 import ADDED, FIELDS, LONG, LONG_RATE, LONG_SECONDS, TEXT, V2, fields_of, ramp


def int_ramp(number, frames):
    return (np.arange(frames) * (40 + number) % 30000) - 15000


def make_sets_1(scratch):
    (V1 / "tars").mkdir()
    rows = []
    for number in range(48):
        data, text = interface.wav(int_ramp(number, 480 + number * 37 % 48 * 40), 16000), "word " * (number % 3) + "end"
        (scratch / f"{number}.wav").write_bytes(data)
        rows.append({"id": f"b{number}", "wav": f"{number}.wav", "text": text, "speaker": f"s{number % 4}"})
        with tarfile.open(V1 / f"tars/{number % 6}.tar", "a") as tar:
            for suffix, content in (("wav", data), ("txt", text.encode())):
                member = tarfile.TarInfo(f"b{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, BytesIO(content))
    (scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    streamload.convert(scratch / "rows.jsonl", SECOND, audio="flac", shard_size=0.05, jobs=1)

    (folder := scratch / "meetings").mkdir()
    turns = []
    for number, seconds in enumerate((95, 64, 20, 5)):
        (folder / f"m{number}.wav").write_bytes(interface.wav(int_ramp(number, seconds * 200), 200))
        turns += [f"SPEAKER m{number} 1 {at} 4.5 <NA> <NA> p{at % 3} <NA> <NA>\n" for at in range(0, seconds - 4, 7)]
    (folder / "turns.rttm").write_text("".join(turns))
    streamload.convert(folder, MEETINGS, audio="flac", shard_size=0.02, jobs=1)
    for made in (SECOND, MEETINGS):
        (made / ".receipts").unlink()
    interface.convert_in_memory(V1 / "converted")


def with_fields(number):
    sample = {"id": f"f{number}", "text": f"número {number}", "speaker": f"s{number % 4}"}
    for name, values in fields_of(number).items():
        if rate := {"audio": 8000, "clean": 4000, "prompt": 8000}.get(name):
            sample[name] = streamload.Audio(values, rate=rate, aligned=name != "prompt")
        else:
            sample[name] = streamload.Array(values, rate=50 if name == "codes" else None)
    return sample


def first_code(batch):
    return {"first": [streamload.Array(np.asarray(codes[0])) for codes in batch["codes"]]}


def make_sets_2():
    streamload.convert(map(with_fields, range(48)), FIELDS, shard_size=0.1, jobs=1)
    streamload.add_fields(FIELDS, ADDED, first_code, load=["codes"])
    manifest = ADDED / "manifest.json"  # its tars are found without the folder in which it was made
    manifest.write_text(manifest.read_text().replace(str(V2), "/elsewhere"))
    texts = ({"id": f"t{n}", "speaker": "none", "words": streamload.Array(np.arange(2 + n % 9))} for n in range(30))
    streamload.convert(texts, TEXT, jobs=1)
    long = {"id": "long", "audio": streamload.Audio(ramp(0, LONG_SECONDS * LONG_RATE), rate=LONG_RATE)}
    streamload.convert([long], LONG, jobs=1)
    for receipts in V2.glob("*/.*"):
        receipts.unlink()


def make_seekable(scratch):
    def repeating(period, frames):
        return np.resize(np.random.default_rng(period).uniform(-0.5, 0.5, period), frames)

    def encoded(samples, rate, *form, **options):
        soundfile.write(file := BytesIO(), samples, rate, format=form[0], subtype=form[1], **options)
        return streamload.Audio(file.getvalue())

    best = {"compression_level": 0.0, "bitrate_mode": "CONSTANT"}
    codes = streamload.Array(np.resize(np.arange(1001, dtype=np.float32), (36 * 50, 160)), rate=50)
    samples = [
        {"id": "wav", "audio": encoded(repeating(1001, 36 * 16000), 16000, "WAV", "PCM_16"), "codes": codes},
        {"id": "flac", "audio": encoded(repeating(12288, 36 * 16000), 16000, "FLAC", "PCM_16")},
        {"id": "mp3", "audio": encoded(repeating(576, 56 * 16000), 16000, "MP3", "MPEG_LAYER_III", **best)},
        {"id": "opus", "audio": encoded(repeating(320, 36 * 16000), 16000, "OGG", "OPUS", compression_level=0.0)},
    ]
    streamload.convert(samples, scratch / "set", audio="copy", jobs=1)
    (scratch / "set/.receipts").unlink()
    shutil.make_archive(V2 / "seekable", "xztar", scratch / "set")


def write_lines(file, values):
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in values.items()]
    if not file.exists():
        text = ("{\n" + ",\n".join(lines) + "\n}\n").replace(str(V1.parent), "FIXTURES")
        file.write_text(re.sub(rf"{tempfile.gettempdir()}/\w+", "/elsewhere", text))


def record_runs(folder, scenarios_in):
    runs, first_states = {}, {}
    for name in scenarios_in(None):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            options, legs = scenarios_in(Path())[name]()
            runs[name], state = [], None
            first_states[name] = first_state(legs[0][0], options)
            for source, leg in legs:
                runs[name].append(run_leg(source, options, leg, state))
                state = runs[name][-1][0]["state"]
    sums = {name: [batch.pop("signed") for batch in batches_of(legs)] for name, legs in runs.items()}
    write_lines(folder / "signed_sums.json", sums)
    write_lines(folder / "first_states.json", first_states)
    write_lines(folder / "runs.json", runs)
    earlier = json.loads((folder / "runs.json").read_text())
    if later := {name: legs for name, legs in runs.items() if name not in earlier}:
        write_lines(folder / "more_runs.json", later)


def record_version_1(scratch):
    if not SECOND.exists():
        make_sets_1(scratch)
    record_runs(V1, scenarios)
    names = interface.names(("icefall", "lightning", "wenet"))
    write_lines(V1 / "interface.json", {"names": names, "flags": interface.flags()})


def record_version_2(scratch):
    if not FIELDS.exists():
        make_sets_2()
    if not (V2 / "seekable.tar.xz").exists():
        make_seekable(scratch)
    if not (V2 / "converted").exists():
        interface.convert_in_memory(V2 / "converted")
    record_runs(V2, scenarios_v2.scenarios)
    write_lines(V2 / "interface.json", {"names": interface.names(), "flags": interface.flags()})


if __name__ == "__main__":
    package = Path(streamload.__file__).parent
    for commit, record in {"7d5ac32": record_version_1, "a3f88ca": record_version_2}.items():
        if not subprocess.run(["git", "diff", "--quiet", commit, "--", "."], cwd=package).returncode:
            with tempfile.TemporaryDirectory() as scratch:
                record(Path(scratch))
            break
    else:
        raise SystemExit(f"fixtures of a released version are made by that version alone, and {package} is none")
