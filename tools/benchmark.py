"""Run the benchmarks of docs/reference/benchmarks.md: python tools/benchmark.py WORK_FOLDER [SUITE ...].

The peers come with the `bench` extra. Corpora and shards are made once and kept in the work folder.
"""

import argparse
import importlib
import json
from pathlib import Path

from benchmarks.workloads import WORKLOADS

SUITES = (
    "speed",
    "conversion",
    "overlap",
    "remote",
    "scale",
    "resume",
    "quality",
    "chunks",
    "rows",
    "in_place",
    "virtual",
)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda text: Path(text).resolve())
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: the first two")
    parser.add_argument("--speech", type=Path, help="a folder of 16 kHz mono speech to cut the test corpora from")
    parser.add_argument("--manifest", type=Path, help="your own corpus instead: NeMo JSONL of whole 16 kHz mono files")
    parser.add_argument("--clips", type=int, default=6000, help="in the long-clip corpus; the others grow with it")
    parser.add_argument("--repeats", type=int, default=3, help="with 0, the speed suite only makes its shards")
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=f"of the speed suite's {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--quick", action="store_true", help="16 clips and one run, only to see that a suite works")
    args = parser.parse_args(arguments)
    if args.quick:
        args.clips, args.repeats, args.work = 16, 1, args.work / "quick"
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    args.work.mkdir(parents=True, exist_ok=True)
    for suite in args.suites or SUITES[:2]:
        print(f"\n## {suite}\n", flush=True)
        rows = []
        for row in importlib.import_module(f"benchmarks.{suite}").run(args):
            if not rows or list(row) != list(rows[-1]):
                print("\n" * bool(rows) + f"| {' | '.join(row)} |\n" + "|---" * len(row) + "|")
            print(f"| {' | '.join(map(shown, row.values()))} |", flush=True)
            rows.append(row)
        (args.work / f"{suite}.json").write_text(json.dumps(rows, indent=1))
        if suite == "speed":
            importlib.import_module("benchmarks.chart").draw(rows, args.work / "speed.png")


def shown(value):
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"
    return "" if value is None else str(value)


if __name__ == "__main__":
    main()
