"""The cost of a 5 s chunk against the length of the recordings and the size of the corpus."""

import itertools
import time

import numpy as np
import soundfile

import streamload
from benchmarks.corpus import RATE, speech
from benchmarks.generated import repeated
from benchmarks.timing import interleaved, set_cached
from streamload.shards.format import manifest


def run(args):
    sets = {
        (minutes, has_turns, hours): repeated(_meetings(args, minutes, has_turns), hours // 4)
        for minutes in (2, 120)
        for has_turns, hours in ((True, 256), (True, 8192), (False, 256))
    }
    results = interleaved({key: (_time, at) for key, at in sets.items()}, args.repeats)
    for (minutes, has_turns, hours), result in results.items():
        yield {"Recordings, min": minutes, "Turns": "yes" if has_turns else "no", "Corpus, h": hours} | result


def _meetings(args, minutes, has_turns):
    """Four hours in two shards, with a turn every two seconds. Without turns, recordings are stored whole."""
    folder = args.work / f"{'meetings' if has_turns else 'recordings'}-{minutes}"
    if not (folder / "shards" / manifest.NAME).exists():
        folder.mkdir(exist_ok=True)
        audio, lines = np.resize(speech(args), minutes * 60 * RATE), []
        for number in range(240 // minutes):
            soundfile.write(folder / f"r{number}.flac", audio, RATE)
            lines += [
                f"SPEAKER r{number} 1 {at} 2.5 <NA> <NA> s{at % 6} <NA> <NA>\n" for at in range(0, minutes * 60 - 3, 2)
            ]
        if has_turns:
            (folder / "turns.rttm").write_text("".join(lines))
        streamload.convert(folder, folder / "shards", shard_size=150)
    set_cached(folder / "shards", True)
    return folder / "shards"


def _time(source):
    from streamload import Chunks, Loader, ShardDataset

    began = time.perf_counter()
    loader = Loader(ShardDataset(source, max_duration=160, chunks=Chunks(5)), 2)
    times, counts = zip(*((time.perf_counter(), len(batch["id"])) for batch in itertools.islice(loader, 300)))
    return {"First batch, s": times[0] - began, "ms a chunk": 1000 * (times[-1] - times[0]) / sum(counts[1:])}
