"""Time and memory to lay out the shards of a very long manifest, which precedes any decoding."""

import resource
import tempfile
import time

from benchmarks.timing import isolated


def run(args):
    path = args.work / "rows.jsonl"
    for count in (1_000_000, 10_000_000):
        with open(path, "w") as file:
            for n in range(count):
                print(
                    f'{{"audio_filepath": "/a/{n}.flac", "duration": {1 + n % 19}, "text": "{"SOME WORDS " * 9}"}}',
                    file=file,
                )
        yield {"Rows": count} | isolated(_lay_out, str(path))
    path.unlink()


def _lay_out(path):
    from streamload.converting.output.layout import ShardLayout
    from streamload.converting.samples.prepare import Recipe
    from streamload.converting.samples.spool import Spool
    from streamload.corpora.options import ReadOptions
    from streamload.corpora.registry import read_corpus
    from streamload.storage.location import Location
    from streamload.storage.remote.client import Remote

    began, recipe = time.perf_counter(), Recipe("copy", None, "lilcom", None, None, 0)
    with tempfile.TemporaryFile(buffering=1 << 20) as lines:
        layout = ShardLayout(
            read_corpus(path, ReadOptions(), Remote()),
            recipe,
            None,
            lines,
            Spool(Location(path).parent, None),
            print,
            ReadOptions(),
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"Seconds": time.perf_counter() - began, "Peak, MB": peak, "Shards": len(layout)}
