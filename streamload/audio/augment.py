"""The arithmetic of augmentation."""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

_SHORTEST_FFT = 4096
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
    """An impulse response, held as a spectrum that serves speech of any length.

    The speech is convolved in overlapping blocks (overlap-save). With a response of 3 samples and
    an FFT of 8, each block gives 6 samples, and needs the 2 that come before them:

        speech    0 0 a b c d e f g h i j k l
        block 1  [. . a b c d e f]
        block 2              [. . g h i j k l]
    """

    def __init__(self, response: np.ndarray) -> None:
        self._overlap = response.shape[-1] - 1
        self._size = max(_SHORTEST_FFT, 2 << self._overlap.bit_length())
        self._direct_path = int(np.abs(response).argmax(axis=-1).min())
        self.spectrum = scipy.fft.rfft(response, self._size)[..., None, :]

    def reverberate(self, speech: np.ndarray) -> np.ndarray:
        """Convolve, keeping the speech's length and power.

        All channels are advanced by the earliest direct path, so the delays between them stay.
        """
        *channels, length = speech.shape
        step, before = self._size - self._overlap, self._overlap - self._direct_path
        count = -(-length // step)
        if count % _LANES > 1:
            count += -count % _LANES
        padded = np.zeros((*channels, count * step + self._overlap), speech.dtype)
        padded[..., before : before + length] = speech
        spectra = scipy.fft.rfft(sliding_window_view(padded, self._size, -1)[..., ::step, :])
        spectra *= self.spectrum
        blocks = scipy.fft.irfft(spectra, overwrite_x=True)[..., self._overlap :]
        wet = blocks.reshape(*channels, -1)[..., :length]
        wet *= _gain(wet, speech, 1.0)
        return wet


def _gain(signal: np.ndarray, reference: np.ndarray, power_ratio: float) -> np.float32:
    power, reference_power = float(np.vdot(signal, signal)), float(np.vdot(reference, reference))
    return np.float32(np.sqrt(power_ratio * reference_power / power) if power else 0)
