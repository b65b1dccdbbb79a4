"""Seeded combinations of a dataset's options."""

import streamload
from support.sets import RATE


def is_kept(sample):
    return sample["meta"]["speaker"] != "s1"


def _cost(sample):
    return 1 + sample["duration"] * RATE


def random_options(rng):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    sized, packed = {"batch_size": one_of(1, 4, 7)}, {"pack": 3 * RATE, "cost": one_of("audio", _cost)}
    options = one_of({"max_duration": 3.0, "max_items": one_of(None, 4)}, sized, packed)
    options |= {} if "max_duration" in options else {"drop_last": one_of(False, True)}
    options |= {} if "pack" in options else {"pad_to": one_of(None, 0.25)}
    options |= one_of({}, {"crop": 0.4}, {"chunks": streamload.Chunks(0.3, 0.3)})
    options |= {} if "chunks" in options else {"transforms": one_of([], [streamload.SpeedPerturb()])}
    options |= one_of(
        {}, {"features": one_of(streamload.Fbank(dither=0.1), streamload.Mel.whisper()), "load": ["audio"]}
    )
    options |= one_of({}, {"keep": is_kept}, {"min_sample_duration": 0.3})
    return options | {"shuffle": one_of(True, True, False), "buffer_mb": one_of(0.2, 100), "seed": int(rng.integers(9))}
