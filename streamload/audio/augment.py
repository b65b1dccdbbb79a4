"""The arithmetic of augmentation."""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

_SHORTEST_BLOCK = 2048
_LANES = 4  # scipy transforms so many blocks at once, in less time than two of them singly


def add_noise(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Mix in noise, looped to the length of the speech, at this ratio of mean powers.

    Both are (T,) or both are (channels, T), as in `Room`.
    """
    length = speech.shape[-1]
    if noise.shape[-1] < length:
        noise = np.tile(noise, -(-length // noise.shape[-1]))
    noise = noise[..., :length]
    mixture = noise * _gain(noise, speech, 10 ** (-snr_db / 10))
    return np.add(mixture, speech, out=mixture if mixture.dtype == speech.dtype else None)


class Room:
    """An impulse response, with spectra that serve speech of any length.

    The speech is convolved in overlapping blocks (overlap-save). With a response of 3 samples and
    an FFT of 8, each block gives 6 samples, and needs the 2 that come before them:

        speech    0 0 a b c d e f g h i j k l
        block 1  [. . a b c d e f]
        block 2              [. . g h i j k l]
    """

    def __init__(self, response: np.ndarray) -> None:
        self._response, self._overlap = response, response.shape[-1] - 1
        self._direct_path = int(np.abs(response).argmax(axis=-1).min())
        block = max(_SHORTEST_BLOCK, 1 << self._overlap.bit_length())
        self._sizes = 2 * block, 3 * block  # of the FFT; the speech's length decides
        self._spectra: dict[int, np.ndarray] = {}

    @property
    def nbytes(self) -> int:
        """The memory that it takes once it has every spectrum."""
        channels = self._response.size // self._response.shape[-1]
        return self._response.nbytes + channels * sum(self._sizes) * self._response.itemsize

    def reverberate(self, speech: np.ndarray) -> np.ndarray:
        """Convolve, keeping the speech's length and power.

        All channels are advanced by the earliest direct path, so the delays between them stay.
        """
        *channels, length = speech.shape
        size = min(self._sizes, key=lambda size: size * self._blocks(length, size))
        if size not in self._spectra:
            self._spectra[size] = scipy.fft.rfft(self._response, size)[..., None, :]
        count, step = self._blocks(length, size), size - self._overlap
        before = self._overlap - self._direct_path
        padded = np.zeros((*channels, count * step + self._overlap), speech.dtype)
        padded[..., before : before + length] = speech
        spectra = scipy.fft.rfft(sliding_window_view(padded, size, -1)[..., ::step, :])
        spectra *= self._spectra[size]
        blocks = scipy.fft.irfft(spectra, overwrite_x=True)[..., self._overlap :]
        wet = blocks.reshape(*channels, -1)[..., :length]
        wet *= _gain(wet, speech, 1.0)
        return wet

    def _blocks(self, length: int, size: int) -> int:
        count = -(-length // (size - self._overlap))
        return count + -count % _LANES if count % _LANES > 1 else count


def _gain(signal: np.ndarray, reference: np.ndarray, power_ratio: float) -> np.float32:
    power = float(np.vdot(signal, signal))
    reference_power = float(np.vdot(reference, reference))
    return np.float32(np.sqrt(power_ratio * reference_power / power) if power else 0)
