"""Conversion with two jobs, beside Lhotse's."""

import shutil
import time

from benchmarks import corpus
from benchmarks.timing import interleaved, set_cached


def run(args):
    from benchmarks.peers import convert_lhotse

    folder = corpus.build(args)
    out = folder / "scratch"

    def before(_):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        set_cached(folder / "audio", True)

    for stored in ("flac", "lilcom"):
        trials = {"ours": (_convert, folder, stored, out), "theirs": (convert_lhotse, folder, stored, out)}
        ours, theirs = (result["seconds"] for result in interleaved(trials, args.repeats, before).values())
        yield {"To": stored, "streamload, s": ours, "Lhotse, s": theirs, "x faster": theirs / ours}
    shutil.rmtree(out)


def _convert(folder, stored, out):
    from streamload import convert

    began = time.perf_counter()
    convert(folder / "manifest.jsonl", out, jobs=2, **corpus.STORED[stored])
    return {"seconds": time.perf_counter() - began}
