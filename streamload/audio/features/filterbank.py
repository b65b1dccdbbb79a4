"""The arithmetic that `Fbank` and `Mel` share: from a padded signal to log mel energies.

    frames -> remove the mean and pre-emphasise (Kaldi only) -> window -> FFT -> power or magnitude
           -> triangular filters -> floor -> natural logarithm

The two differ in how they pad the signal, and in the window and triangles that they pass here.

The numpy code is the reference. mel_kernel.c does the same several times faster, and is used if the
installation could build it.
"""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import as_strided

try:
    from streamload.audio.features import mel_kernel
except ImportError:
    mel_kernel = None  # type: ignore[assignment]

_KERNEL_VERSION = 1  # a checkout may still hold the build of an older mel_kernel.c
_BLOCK = 256  # frames at a time, so that every stage finds its input in the cache
_BAND = 16  # mel bins to a product: each group of triangles covers a narrow band of the spectrum

NO_EDGE = np.zeros(0, np.float32)


def _fastest_implementation() -> str:
    if getattr(mel_kernel, "VERSION", None) != _KERNEL_VERSION:
        return "numpy"
    return "avx2" if mel_kernel.HAS_AVX2 else "baseline"


IMPLEMENTATION = _fastest_implementation()


class Filterbank:
    """Tables for one setting at one sample rate.

    Args:
        window: As long as a frame. Frames are filled up with zeros to `fft_size`.
        hop: Samples from one frame to the next.
        triangles: The weight of each FFT bin in each mel bin.
        floor: Smaller energies are raised to this.
        preemphasis: If set, each frame also loses its mean.
        magnitude_epsilon: If set, the spectrum is sqrt(power + this) and not the power.
    """

    def __init__(
        self,
        window: np.ndarray,
        hop: int,
        fft_size: int,
        triangles: np.ndarray,
        floor: float,
        preemphasis: float | None = None,
        magnitude_epsilon: float | None = None,
    ) -> None:
        self.width = len(window)
        self.hop = hop
        self._floor = np.float32(floor)
        self._preemphasis, self._magnitude_epsilon = preemphasis, magnitude_epsilon
        self._bins, self._plan = triangles.shape[1], None
        if IMPLEMENTATION != "numpy":
            all_fft_bins = np.pad(triangles, ((0, fft_size // 2 + 1 - len(triangles)), (0, 0)))
            self._plan = mel_kernel.make_plan(
                window.astype(np.float32).tobytes(),
                hop,
                fft_size,
                all_fft_bins.T.astype(np.float32).tobytes(),
                floor,
                preemphasis or 0.0,
                magnitude_epsilon is not None,
                magnitude_epsilon or 0.0,
            )
        # A whole block of padded windows, as numpy is quickest on arrays of one shape.
        padded = np.pad(window, (0, fft_size - len(window))).astype(np.float32)
        self._windows = np.tile(padded, (_BLOCK, 1))
        if magnitude_epsilon is None:  # the filters then add up real and imaginary squares too
            triangles = np.repeat(triangles, 2, axis=0)
        self._bands = _bands(triangles.astype(np.float32))

    def compute_into(
        self, out: np.ndarray, left: np.ndarray, samples: np.ndarray, right: np.ndarray
    ) -> None:
        """Fill each row of `out` from one frame of the samples between their two edges."""
        pieces = [np.ascontiguousarray(piece, np.float32) for piece in (left, samples, right)]
        if sum(map(len, pieces)) < (len(out) - 1) * self.hop + self.width:
            raise ValueError(f"{len(samples)} samples are too few for {len(out)} frames")
        if out.shape[1:] != (self._bins,) or pieces[1].ndim != 1:
            raise ValueError(
                f"one channel of samples gives frames of {self._bins} values; "
                f"the samples have the shape {pieces[1].shape}, and `out` has {out.shape}"
            )
        fits_kernel = self._plan and out.dtype == np.float32 and out.flags.c_contiguous
        if fits_kernel and IMPLEMENTATION != "numpy":
            left, samples, right = pieces
            mel_kernel.compute(self._plan, out, left, samples, right, IMPLEMENTATION == "avx2")
        else:
            self._compute_with_numpy(out, np.concatenate(pieces))

    def _compute_with_numpy(self, out: np.ndarray, signal: np.ndarray) -> None:
        count, width = len(out), self.width
        frames = self._frames(signal, count)
        if factor := self._preemphasis:
            # This is done once on the signal, not on each frame. The two differ only in a frame's
            # first sample. It also turns the removal of a mean m into that of (1 - factor) m.
            firsts = frames[:, 0] * np.float32(1 - factor)
            offsets = np.einsum("ij->i", frames)[:, None] * np.float32((1 - factor) / width)
            frames = self._frames(_emphasised(signal, factor), count)

        padded = np.zeros_like(self._windows[:count])
        for at in range(0, count, _BLOCK):
            these = slice(at, at + _BLOCK)
            rows = out[these]
            block = padded[: len(rows)]
            block[:, :width] = frames[these]
            if factor:
                block[:, 0] = firsts[these]
                block -= offsets[these]
            block *= self._windows[: len(rows)]
            spectrum = self._spectrum(block)
            for bins, band, weights in self._bands:
                np.matmul(spectrum[:, band], weights, out=rows[:, bins])
            np.log(np.maximum(rows, self._floor, out=rows), out=rows)

    def _frames(self, signal: np.ndarray, count: int) -> np.ndarray:
        return as_strided(signal, (count, self.width), (4 * self.hop, 4))

    def _spectrum(self, block: np.ndarray) -> np.ndarray:
        squares = scipy.fft.rfft(block).view(np.float32)
        squares *= squares
        if self._magnitude_epsilon is None:
            return squares
        return np.sqrt(squares[:, ::2] + squares[:, 1::2] + np.float32(self._magnitude_epsilon))


def mirrored_edges(
    samples: np.ndarray, left: int, right: int, repeats_ends: bool
) -> tuple[np.ndarray, np.ndarray]:
    """So many samples to go before and after. Two before 1 2 3 are 3 2, or with repeats 2 1."""
    if max(left, right) >= len(samples):  # the mirror image is mirrored again
        padded = np.pad(samples, (left, right), "symmetric" if repeats_ends else "reflect")
        return padded[:left], padded[left + len(samples) :]
    skip = 0 if repeats_ends else 1
    return samples[skip : skip + left][::-1], samples[::-1][skip : skip + right]


def triangles_between(edges: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The height at each place of each triangle, which peaks at an edge and ends at the next two.

    With the edges 0, 2, 4, 8, the place 3 has the heights 0.5 and 0.5, and 5 has 0 and 0.75.
    """
    widths = np.diff(edges)
    rising = (places[:, None] - edges[:-2]) / widths[:-1]
    falling = (edges[2:] - places[:, None]) / widths[1:]
    return np.maximum(0, np.minimum(rising, falling))


def _bands(triangles: np.ndarray) -> list[tuple[slice, slice, np.ndarray]]:
    """Groups of mel bins, each with the part of the spectrum that it covers and its weights."""
    bands = []
    for first in range(0, triangles.shape[1], _BAND):
        bins = slice(first, first + _BAND)
        used = np.flatnonzero(triangles[:, bins].any(axis=1))
        band = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        bands.append((bins, band, np.ascontiguousarray(triangles[band, bins])))
    return bands


def _emphasised(signal: np.ndarray, factor: float) -> np.ndarray:
    result = np.empty_like(signal)
    result[0] = 0
    np.multiply(signal[:-1], np.float32(-factor), out=result[1:])
    result[1:] += signal[1:]
    return result
