"""The arithmetic of augmentation."""

import numpy as np
import scipy.fft


def add_noise(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Mix in noise, looped to the length of the speech, at this ratio of mean powers.

    Both are (T,) or both are (channels, T), as in `reverberate`.
    """
    length = speech.shape[-1]
    noise = np.tile(noise, -(-length // noise.shape[-1]))[..., :length]
    return speech + noise * _gain(noise, speech, 10 ** (-snr_db / 10))


def reverberate(speech: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve with an impulse response, keeping the speech's length and power.

    All channels are advanced by the earliest direct path, so the delays between them stay.
    """
    length = speech.shape[-1]
    size = scipy.fft.next_fast_len(length + response.shape[-1] - 1, real=True)
    wet = scipy.fft.irfft(scipy.fft.rfft(speech, size) * scipy.fft.rfft(response, size), size)
    wet = wet[..., np.abs(response).argmax(axis=-1).min() :][..., :length]
    return wet * _gain(wet, speech, 1.0)


def _gain(signal: np.ndarray, reference: np.ndarray, power_ratio: float) -> np.float32:
    power, reference_power = float(np.vdot(signal, signal)), float(np.vdot(reference, reference))
    return np.float32(np.sqrt(power_ratio * reference_power / power) if power else 0)
