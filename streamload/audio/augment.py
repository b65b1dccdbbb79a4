"""The arithmetic of augmentation."""

import numpy as np
import scipy.fft


def within_range(samples: np.ndarray) -> np.ndarray:
    """Scale down, as a whole, audio that has left ±1. Clipping would distort it and change any SNR."""
    peak = np.abs(samples).max(initial=0)
    return samples / peak if peak > 1 else samples


def add_noise(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Mix in noise, looped to the length of the speech, at this ratio of mean powers."""
    noise = np.resize(noise, len(speech))
    return within_range(speech + noise * _gain(noise, speech, 10 ** (-snr_db / 10)))


def reverberate(speech: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve with an impulse response, keeping the speech's length, power, and timing by the direct path."""
    size = scipy.fft.next_fast_len(len(speech) + len(response) - 1, real=True)
    wet = scipy.fft.irfft(scipy.fft.rfft(speech, size) * scipy.fft.rfft(response, size), size)
    wet = wet[np.abs(response).argmax() :][: len(speech)]
    return within_range(wet * _gain(wet, speech, 1.0))


def _gain(signal: np.ndarray, reference: np.ndarray, power_ratio: float) -> np.float32:
    power = float(np.dot(signal, signal))
    return np.float32(np.sqrt(power_ratio * float(np.dot(reference, reference)) / power) if power else 0)
