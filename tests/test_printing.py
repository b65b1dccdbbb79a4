"""Public objects print as the call that makes them, and nothing stored follows how they print."""

import dataclasses
import functools

import numpy as np
import pytest
from benchmarks.range_server import web_server

import streamload
from streamload import Array, Audio, Fbank, Loader, Mel, Mix, ShardDataset
from streamload.audio.features.extractor import as_extractor
from streamload.converting.samples.prepare import Recipe

MEL = (
    "Mel(sample_rate=16000, fft_size=400, hop_length=160, window_length=0, num_mel_bins=80, low_freq=0.0, "
    "high_freq=0.0, mel_scale='slaney', center=True, power=2, epsilon=0.0, floor=1e-10, whisper_scaling=True)"
)
FBANK = (
    "Fbank(num_mel_bins=80, frame_length=0.025, frame_shift=0.01, low_freq=20.0, high_freq=-400.0, "
    "snip_edges=False, scale=1.0)"
)


def is_long(sample):
    return sample["duration"] > 1


@pytest.mark.parametrize(
    "call",
    [
        "Fbank()",
        "Mel(num_mel_bins=128, whisper_scaling=True)",
        "Gain(p=0.5)",
        "SpeedPerturb(factors=(0.9,))",
        "SpecAugment(time_warp=80)",
        "Chunks(10, step=5)",
        "Audio('a.wav', start=1.0)",
        "ShardSet(SET)",
        "Reverb(SET)",
        "Mix({SET: 0.7, 'other': 0.3}, endless=True)",
        "ShardDataset(SET, max_duration=9, features=Fbank(), keep=is_long, transforms=[AddNoise(SET, p=0.1), Gain()])",
        "lockstep(Loader(ShardDataset(Mix([SET]), batch_size=4), num_workers=2), until='first')",
    ],
)
def test_an_object_prints_as_its_call(shards, call):
    call = call.replace("SET", repr(str(shards)))
    names = {name: getattr(streamload, name) for name in streamload.__all__ if name in call}
    assert repr(eval(call, names | {"is_long": is_long})) == call


def test_defaults_are_left_out_and_large_values_are_cut():
    assert repr(streamload.Gain((-6.0, 6.0), p=1)) == "Gain()"
    assert repr(Array(np.zeros((75, 8)), rate=75)) == "Array(<array of (75, 8)>, rate=75)"
    assert repr(Audio(bytes(5000))) == "Audio(<5,000 bytes>)"
    text = repr(Mix([f"sets/{number}" for number in range(1000)], temperature=2))
    assert len(text) < 200 and text.endswith("'sets/7', ... 992 more], temperature=2)")


def test_a_users_functions_and_objects_print_no_address(shards):
    class Mine:
        def __call__(self, sample, rng):
            return sample

    transforms = [Mine(), Mine().__call__, lambda sample, rng: sample, functools.partial(Mine(), rng=None)]
    text = repr(ShardDataset(shards, batch_size=2, transforms=transforms))
    assert text.endswith("transforms=[Mine(...), __call__, <lambda>, partial(Mine(...), ...)])")


def test_printing_shows_no_secret_and_reads_nothing(shards):
    with web_server(shards) as server:
        url = server.url.replace("://", "://ann:secret@") + "?signature=secret"
        options = {"storage_options": {"headers": {"Authorization": "secret"}}}
        noise = streamload.AddNoise(url, **options)
        loader = Loader(ShardDataset(Mix({url: 1}), batch_size=2, transforms=[noise], **options))
        others = [streamload.ShardSet(url, **options), Audio(url), Array(url), Audio("pipe:curl -u secret a.tar")]
        requests, text = len(server.requests), repr([loader, *others])
        assert len(server.requests) == requests
    assert "secret" not in text and "ann" not in text and text.count(f"'{server.url}'") == 5


@dataclasses.dataclass
class Wrapper:
    inner: object

    def num_frames(self, samples, rate):
        return self.inner.num_frames(samples, rate)

    def __call__(self, samples, rate):
        return self.inner(samples, rate)


@pytest.mark.parametrize(("extractor", "released"), [(Fbank(), FBANK), (Mel.whisper(), MEL)])
def test_stored_names_of_extractors_are_those_of_the_release(extractor, released):
    assert f"fbank={released}," in repr(Recipe(fbank=extractor))
    wrapped = as_extractor(Wrapper(extractor))
    assert wrapped.settings() == {"type": f"Wrapper(inner={released})"}
    assert f"fbank=Wrapper(inner={released})," in repr(Recipe(fbank=wrapped))
