"""`Extractor`: what `features=` takes. It is an `Fbank`, a `Mel`, or a user's object, wrapped."""

import dataclasses
from contextvars import ContextVar
from typing import Any

import numpy as np

from streamload.printing import PrintsAsCall

_PROBE_SECONDS = 10_000
_is_for_storage = ContextVar("is_for_storage", default=False)


class Extractor(PrintsAsCall):
    """Computes frames of features, and tells their number ahead so that batches can be planned."""

    def __repr__(self) -> str:
        return self._stored_name() if _is_for_storage.get() else super().__repr__()

    def _stored_name(self) -> str:
        raise NotImplementedError

    def num_frames(self, samples: Any, rate: int) -> Any:
        """The number of frames for so many samples; takes a number or an array."""
        raise NotImplementedError

    def compute_into(
        self,
        out: np.ndarray,
        samples: np.ndarray,
        rate: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        """Like calling, but write to `out`, a float32 array of `num_frames` rows."""
        raise NotImplementedError

    @property
    def is_random(self) -> bool:
        """Internal: whether it wants a generator."""
        return False

    @property
    def pads_with_silence(self) -> bool:
        """Internal: whether, under `pad_to`, the audio is padded and not its features."""
        return False

    def compute_padded_into(self, out: np.ndarray, samples: np.ndarray, padded: int) -> None:
        """Internal: the features of the samples with zeros after them, `padded` in all."""
        raise NotImplementedError

    def frame_format(self, rate: int) -> tuple[int, float]:
        """Internal: the values in a frame, and the seconds from one frame to the next."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Internal: what a manifest says of features that were made with this."""
        raise NotImplementedError

    def __call__(
        self, samples: np.ndarray, rate: int, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The (frames, bins) float32 features of mono samples. `rng` draws any dither."""
        if np.ndim(samples) != 1:
            raise ValueError(
                f"{type(self).__name__} takes one channel of samples, "
                f"not an array of shape {np.shape(samples)}"
            )
        shape = int(self.num_frames(len(samples), rate)), self.frame_format(rate)[0]
        out = np.empty(shape, np.float32)
        self.compute_into(out, samples, rate, rng)
        return out


def stored_name(extractor: Extractor | None) -> str:
    """The text by which manifests and reruns of `convert` know an extractor. It must not change.

    A user's extractor is known by its own repr, which may hold an `Fbank` or a `Mel`. So those give
    their stored names in place of their reprs while this runs.
    """
    token = _is_for_storage.set(True)
    try:
        return repr(extractor)
    finally:
        _is_for_storage.reset(token)


def as_extractor(features: Any) -> Extractor:
    if isinstance(features, Extractor):
        return features
    if isinstance(features, type) or not (callable(features) and hasattr(features, "num_frames")):
        raise TypeError(
            "features must be a streamload.Fbank, a streamload.Mel, or an object with "
            f"num_frames(samples, rate) that can be called with (samples, rate); got {features!r}"
        )
    return _UsersExtractor(features)


def required_rate(extractor: Extractor | None) -> int | None:
    """The only sample rate that it works at, if there is one."""
    return getattr(extractor, "sample_rate", None)


def make_plain(settings: Any) -> None:
    """Turn numpy's numbers in a frozen dataclass into Python's, as manifests are JSON."""
    for field in dataclasses.fields(settings):
        if field.type in (int, float, bool):
            object.__setattr__(settings, field.name, field.type(getattr(settings, field.name)))


class _UsersExtractor(Extractor):
    """Asks no more of an object than `num_frames` for one number, and a call."""

    def __init__(self, given: Any) -> None:
        self._given, self.sample_rate = given, getattr(given, "sample_rate", None)
        self._formats: dict[int, tuple[int, float]] = {}

    def __repr__(self) -> str:
        """It is also the stored name, so it must hold no address in memory."""
        kind = type(self._given)
        if kind.__repr__ is not object.__repr__:
            return repr(self._given)
        attributes = getattr(self._given, "__dict__", {}).items()
        plain = {name: v for name, v in attributes if isinstance(v, int | float | str)}
        return f"{kind.__qualname__}({plain})"

    def num_frames(self, samples: Any, rate: int) -> Any:
        counts = [self._given.num_frames(count, rate) for count in np.ravel(samples).tolist()]
        return np.array(counts, np.int64).reshape(np.shape(samples))

    def compute_into(
        self,
        out: np.ndarray,
        samples: np.ndarray,
        rate: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        if len(samples):  # a sample may lack audio
            out[...] = self._compute(samples, rate, out.shape[1:])

    def frame_format(self, rate: int) -> tuple[int, float]:
        if rate not in self._formats:
            samples = _PROBE_SECONDS * rate
            frames = int(self.num_frames(2 * samples, rate) - self.num_frames(samples, rate))
            if frames <= 0:
                raise ValueError(
                    f"{self!r} must give more frames for longer audio; to pad, pass pad_to="
                )
            hop = samples / frames
            hop = round(hop) if abs(hop - round(hop)) <= hop / frames else hop
            values = self._compute(np.zeros(rate, np.float32), rate).shape[1]
            self._formats[rate] = values, hop / rate
        return self._formats[rate]

    def settings(self) -> dict[str, Any]:
        return {"type": stored_name(self)}

    def _compute(
        self, samples: np.ndarray, rate: int, frame: tuple[int, ...] | None = None
    ) -> np.ndarray:
        result = np.asarray(self._given(samples, rate))
        frames = self.num_frames(len(samples), rate)
        if result.ndim != 2 or result.shape != (frames, *(frame or result.shape[1:])):
            raise ValueError(
                f"{self!r} gave the shape {result.shape} for {len(samples)} samples; it must give "
                f"the {frames} rows that its num_frames promises, always of the same width"
            )
        return result
