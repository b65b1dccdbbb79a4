"""Log mel filterbank features, as Kaldi defines them."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, cast

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import as_strided

_BLOCK = 256  # frames at a time, so that every stage finds its input in the cache
_BAND = 16  # mel bins to a product: each group of triangles covers a narrow band of the spectrum
_FLOOR = np.finfo(np.float32).eps
_PREEMPHASIS = 0.97


@dataclass(frozen=True, kw_only=True)
class Fbank:
    """Log mel filterbank features as Kaldi defines them, by default with Lhotse's settings.

    Pass it as `features=` to `ShardDataset` or `convert`, or call it with mono samples in ±1 and
    their rate. There is no dither.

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
    """

    num_mel_bins: int = 80
    frame_length: float = 0.025
    frame_shift: float = 0.01
    low_freq: float = 20.0
    high_freq: float = -400.0
    snip_edges: bool = False
    scale: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(
            self
        ):  # plain numbers, not numpy's, since the settings are written to manifests
            object.__setattr__(self, field.name, cast(type, field.type)(getattr(self, field.name)))
        if self.num_mel_bins < 1 or not 0 < self.frame_shift <= self.frame_length:
            raise ValueError(f"{self} needs a mel bin or more, and 0 < frame_shift <= frame_length")

    @classmethod
    def kaldi(cls, num_mel_bins: int = 80) -> "Fbank":
        """The settings of Kaldi and WeNet, without dither."""
        return cls(num_mel_bins=num_mel_bins, high_freq=0.0, snip_edges=True, scale=32768.0)

    def num_frames(self, samples: Any, rate: int) -> Any:
        """The number of frames for so many samples; takes a number or an array."""
        width, hop = int(self.frame_length * rate), int(self.frame_shift * rate)
        return (
            np.maximum(0, 1 + (samples - width) // hop)
            if self.snip_edges
            else (samples + hop // 2) // hop
        )

    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        if np.ndim(samples) != 1:
            raise ValueError(
                f"Fbank takes one channel of samples, not an array of shape {np.shape(samples)}"
            )
        out = np.empty((int(self.num_frames(len(samples), rate)), self.num_mel_bins), np.float32)
        self.compute_into(out, samples, rate)
        return out

    def compute_into(self, out: np.ndarray, samples: np.ndarray, rate: int) -> None:
        """Like calling, but write to `out`, a float32 array of `num_frames` rows."""
        if not (count := len(out)):
            return
        windows, bands = _tables(self, rate)
        width, hop = int(self.frame_length * rate), int(self.frame_shift * rate)
        signal = self._with_edges(np.asarray(samples, np.float32), count, width, hop)

        # Pre-emphasis is done once on the signal, not on each frame. The two differ only in a
        # frame's first sample, where the window is zero. It also turns the removal of a mean m into
        # that of (1 - 0.97) m.
        emphasised = np.empty_like(signal)
        emphasised[0] = 0
        np.multiply(signal[:-1], np.float32(-_PREEMPHASIS), out=emphasised[1:])
        emphasised[1:] += signal[1:]
        raw, frames = (as_strided(x, (count, width), (4 * hop, 4)) for x in (signal, emphasised))
        offsets = np.einsum("ij->i", raw)[:, None] * np.float32((1 - _PREEMPHASIS) / width)

        padded = np.zeros_like(windows[:count])
        for at in range(0, count, _BLOCK):
            rows = out[at : at + _BLOCK]
            block = padded[: len(rows)]
            block[:, :width] = frames[at : at + _BLOCK]
            block -= offsets[at : at + _BLOCK]
            block *= windows[
                : len(rows)
            ]  # whole rows, as numpy is quickest on those; the window zeroes the tail
            squares = scipy.fft.rfft(block).view(np.float32)
            squares *= squares
            for bins, band, weights in bands:
                np.matmul(squares[:, band], weights, out=rows[:, bins])
            np.log(np.maximum(rows, _FLOOR, out=rows), out=rows)

    def _with_edges(self, samples: np.ndarray, count: int, width: int, hop: int) -> np.ndarray:
        if self.snip_edges:
            return np.ascontiguousarray(samples)
        left = (width - hop) // 2
        right = max(0, (count - 1) * hop + width - left - len(samples))
        if max(left, right) > len(samples):
            return np.pad(samples, (left, right), "symmetric")
        return np.concatenate([samples[:left][::-1], samples, samples[::-1][:right]])


@lru_cache(maxsize=16)
def _tables(fbank: Fbank, rate: int) -> tuple[np.ndarray, list[tuple[slice, slice, np.ndarray]]]:
    """A block of padded windows, and mel triangles over interleaved real and imaginary squares."""
    width = int(fbank.frame_length * rate)
    fft_size = 1 << (width - 1).bit_length()
    high = fbank.high_freq if fbank.high_freq > 0 else rate / 2 + fbank.high_freq
    if not 0 <= fbank.low_freq < high <= rate / 2:
        raise ValueError(
            f"Fbank's band of {fbank.low_freq:g} to {high:g} Hz does not fit audio at {rate} Hz"
        )
    edges = np.linspace(
        np.log1p(fbank.low_freq / 700), np.log1p(high / 700), fbank.num_mel_bins + 2
    )
    mels = np.log1p(np.arange(fft_size // 2) * rate / fft_size / 700)[:, None]
    triangles = np.maximum(0, np.minimum(mels - edges[:-2], edges[2:] - mels)) / (
        edges[1] - edges[0]
    )
    triangles = np.repeat(triangles, 2, axis=0).astype(np.float32)
    bands = []
    for first in range(0, fbank.num_mel_bins, _BAND):
        bins = slice(first, first + _BAND)
        used = np.flatnonzero(triangles[:, bins].any(axis=1))
        band = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        bands.append((bins, band, np.ascontiguousarray(triangles[band, bins])))
    window = np.pad(np.hanning(width) ** 0.85 * fbank.scale, (0, fft_size - width))
    return np.tile(window.astype(np.float32), (_BLOCK, 1)), bands
