"""Log mel filterbank features, as Kaldi defines them."""

import dataclasses
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from streamload.audio.features.extractor import Extractor, make_plain
from streamload.audio.features.filterbank import (
    NO_EDGE,
    Filterbank,
    mirrored_edges,
    triangles_between,
)
from streamload.checks import check_choice

_FLOOR = float(np.finfo(np.float32).eps)
_PREEMPHASIS = 0.97
_WINDOWS = {"povey": lambda width: np.hanning(width) ** 0.85, "hamming": np.hamming}
# A rerun of `convert`, and `merge`, compare settings with those of format 1, which lacks these.
_UNSTATED = {"dither": 0.0, "window": "povey"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Fbank(Extractor):
    """Log mel filterbank features as Kaldi defines them, by default with Lhotse's settings.

    Pass it as `features=` to `ShardDataset` or `convert`, or call it with mono samples in ±1 and
    their rate.

    >>> Fbank()(np.zeros(16000, np.float32), 16000).shape
    (100, 80)

    Args:
        num_mel_bins: Values in a frame.
        frame_length: Seconds that a frame covers.
        frame_shift: Seconds from one frame to the next.
        low_freq: The lower edge of the first bin, in Hz.
        high_freq: The upper edge of the last. Zero or less counts down from half the sample rate.
        snip_edges: Keep only the frames that lie wholly within the audio.
        scale: Samples are multiplied by this first. Kaldi's are 16-bit numbers, so it uses 32768.
        dither: The deviation of Gaussian noise that is added to the scaled samples. In a dataset
            and in `convert`, it is drawn from the seed.
        window: "povey" or "hamming".
    """

    num_mel_bins: int = 80
    frame_length: float = 0.025
    frame_shift: float = 0.01
    low_freq: float = 20.0
    high_freq: float = -400.0
    snip_edges: bool = False
    scale: float = 1.0
    dither: float = 0.0
    window: str = "povey"

    def __post_init__(self) -> None:
        make_plain(self)
        check_choice("window", self.window, _WINDOWS)
        if self.num_mel_bins < 1 or not 0 < self.frame_shift <= self.frame_length:
            raise ValueError(f"{self} needs a mel bin or more, and 0 < frame_shift <= frame_length")
        if not 0 <= self.dither < np.inf:
            raise ValueError(f"dither must be a number from 0, not {self.dither!r}")

    def _stored_name(self) -> str:
        return f"Fbank({', '.join(f'{name}={value!r}' for name, value in self._stated().items())})"

    @classmethod
    def kaldi(
        cls, num_mel_bins: int = 80, *, dither: float = 0.0, window: str = "povey"
    ) -> "Fbank":
        """The settings of Kaldi and WeNet. WeSpeaker's have `dither=1.0, window="hamming"`."""
        kaldis: dict[str, Any] = {"high_freq": 0.0, "snip_edges": True, "scale": 32768.0}
        return cls(num_mel_bins=num_mel_bins, dither=dither, window=window, **kaldis)

    def num_frames(self, samples: Any, rate: int) -> Any:
        """The number of frames for so many samples; takes a number or an array."""
        width = int(self.frame_length * rate)
        hop = int(self.frame_shift * rate)
        if self.snip_edges:
            return np.maximum(0, 1 + (samples - width) // hop)
        return (samples + hop // 2) // hop

    def compute_into(
        self,
        out: np.ndarray,
        samples: np.ndarray,
        rate: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        """Like calling, but write to `out`, a float32 array of `num_frames` rows."""
        if not len(out):
            return
        bank = _filterbank(self, rate)
        samples = np.asarray(samples, np.float32)
        if self.dither:
            noise = (rng or np.random.default_rng(0)).standard_normal(len(samples), np.float32)
            samples = samples + noise * np.float32(self.dither / self.scale)
        left = right = NO_EDGE
        if not self.snip_edges:
            before = (bank.width - bank.hop) // 2
            after = max(0, (len(out) - 1) * bank.hop + bank.width - before - len(samples))
            left, right = mirrored_edges(samples, before, after, repeats_ends=True)
        bank.compute_into(out, left, samples, right)

    @property
    def is_random(self) -> bool:
        return self.dither > 0

    def frame_format(self, rate: int) -> tuple[int, float]:
        return self.num_mel_bins, self.frame_shift

    def settings(self) -> dict[str, Any]:
        return {"type": "fbank", **self._stated()}

    def _stated(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self).items()
        return {name: value for name, value in settings if _UNSTATED.get(name) != value}


@lru_cache(maxsize=16)
def _filterbank(fbank: Fbank, rate: int) -> Filterbank:
    width = int(fbank.frame_length * rate)
    fft_size = 1 << (width - 1).bit_length()
    high = fbank.high_freq if fbank.high_freq > 0 else rate / 2 + fbank.high_freq
    if not 0 <= fbank.low_freq < high <= rate / 2:
        raise ValueError(
            f"Fbank's band of {fbank.low_freq:g} to {high:g} Hz does not fit audio at {rate} Hz"
        )
    # Kaldi's triangles are straight on the mel scale.
    lowest, highest = np.log1p(fbank.low_freq / 700), np.log1p(high / 700)
    edges = np.linspace(lowest, highest, fbank.num_mel_bins + 2)
    triangles = triangles_between(edges, np.log1p(np.arange(fft_size // 2) * rate / fft_size / 700))
    window = _WINDOWS[fbank.window](width) * fbank.scale
    hop = int(fbank.frame_shift * rate)
    return Filterbank(window, hop, fft_size, triangles, _FLOOR, preemphasis=_PREEMPHASIS)
