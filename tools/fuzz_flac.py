"""Fuzz the FLAC kernel under the address and undefined-behaviour sanitizers: python tools/fuzz_flac.py WORK_FOLDER.

It needs Clang with libFuzzer, `flac` and ffmpeg. The first inputs are made by the encoders of the tests. An input that
fails is left in the work folder; the program `fuzzer` there runs it again.
"""

import argparse
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

TOOLS = Path(__file__).resolve().parent
sys.path.append(str(TOOLS.parent / "tests"))

from support import flac  # noqa: E402

SANITIZERS = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]


def write_seeds(folder):
    folder.mkdir(parents=True, exist_ok=True)
    encoders = [flac.by_hand, flac.by_hand, flac.by_soundfile, flac.by_flac, flac.by_ffmpeg]
    for seed in range(200):
        rng = np.random.default_rng(seed)
        frames, channels = int(rng.choice([40, 200, 700, 2500])), 1 + seed % 2
        stream = encoders[seed % len(encoders)](rng, flac.signal(rng, frames, channels))
        start = int(rng.integers(frames)) if rng.integers(2) else 0
        request = struct.pack(">BHBH", channels, start, 0, frames - start)
        (folder / f"seed{seed}").write_bytes(request + stream)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda text: Path(text).resolve())
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clang", default="clang", help="the compiler's command")
    args = parser.parse_args()
    write_seeds(args.work / "inputs")
    fuzzer = args.work / "fuzzer"
    subprocess.run([args.clang, "-O2", "-g", *SANITIZERS, TOOLS / "fuzz_flac.c", "-o", fuzzer], check=True)
    limits = [f"-max_total_time={round(60 * args.minutes)}", "-max_len=16384", "-timeout=10"]
    sys.exit(subprocess.run([fuzzer, "inputs", *limits, "-print_final_stats=1"], cwd=args.work).returncode)


if __name__ == "__main__":
    main()
