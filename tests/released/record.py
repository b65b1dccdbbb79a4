"""How the fixtures of format 1 were made. It writes only with the package of commit 7d5ac32:

git worktree add RELEASE 7d5ac32 && PYTHONPATH=RELEASE:tests python tests/released/record.py
"""

import json
import subprocess
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

import interface
import numpy as np
from scenarios import MEETINGS, SECOND, V1, run_leg, scenarios

import streamload

RELEASE = "7d5ac32"


def ramp(number, frames):
    return (np.arange(frames) * (40 + number) % 30000) - 15000


def make_sets(scratch):
    (V1 / "tars").mkdir()
    rows = []
    for number in range(48):
        data, text = interface.wav(ramp(number, 480 + number * 37 % 48 * 40), 16000), "word " * (number % 3) + "end"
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
        (folder / f"m{number}.wav").write_bytes(interface.wav(ramp(number, seconds * 200), 200))
        turns += [f"SPEAKER m{number} 1 {at} 4.5 <NA> <NA> p{at % 3} <NA> <NA>\n" for at in range(0, seconds - 4, 7)]
    (folder / "turns.rttm").write_text("".join(turns))
    streamload.convert(folder, MEETINGS, audio="flac", shard_size=0.02, jobs=1)
    for made in (SECOND, MEETINGS):
        (made / ".receipts").unlink()
    interface.convert_in_memory(V1 / "converted")


def record_runs():
    lines = []
    for name in scenarios(None):
        with tempfile.TemporaryDirectory() as scratch:
            source, options, legs = scenarios(Path(scratch))[name]()
            outcomes, state = [], None
            for leg in legs:
                outcomes.append(run_leg(source, options, leg, state))
                state = outcomes[-1][0]["state"]
        lines.append(f"{json.dumps(name)}: {json.dumps(outcomes, separators=(',', ':'))}")
    (V1 / "runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    changes = ["git", "diff", "--quiet", RELEASE, "--", "."]
    if subprocess.run(changes, cwd=Path(streamload.__file__).parent).returncode:
        raise SystemExit(f"fixtures of a released version are made by that version alone: commit {RELEASE}")
    with tempfile.TemporaryDirectory() as scratch:
        make_sets(Path(scratch))
    record_runs()
    (V1 / "interface.json").write_text(json.dumps({"names": interface.names(), "flags": interface.flags()}) + "\n")
