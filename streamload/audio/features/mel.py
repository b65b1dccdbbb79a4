"""Log mel spectrograms, as Whisper and the vocoders define them."""

import math
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from streamload.audio.features.extractor import Extractor, make_plain
from streamload.audio.features.filterbank import Filterbank, mirrored_edges, triangles_between
from streamload.checks import check_choice, check_positive, check_sample_rate

_WHISPER_RANGE = 8.0  # powers of ten below a clip's peak
# Slaney's scale is linear up to 15 mels at 1,000 Hz, and above that has 27 mels to a factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


@dataclass(frozen=True, kw_only=True, repr=False)
class Mel(Extractor):
    """A log mel spectrogram with a periodic Hann window and reflected edges.

    Pass it as `features=` to `ShardDataset` or `convert`, which resample the audio for it. Or call
    it with mono samples in ±1 at its rate. Start from the preset of your model:

    >>> Mel.whisper()(np.zeros(16000, np.float32), 16000).shape
    (100, 80)

    Args:
        sample_rate: In Hz.
        fft_size: Samples in a frame.
        hop_length: Samples from one frame to the next.
        window_length: Samples under the window, which lies in the middle of the frame. The default
            is `fft_size`.
        num_mel_bins: Values in a frame.
        low_freq, high_freq: The filters' range in Hz. Zero for `high_freq` is half the rate.
        mel_scale: "slaney" gives librosa's filters, of equal area. "htk" gives torchaudio's, of
            equal height.
        center: Reflect half a frame at each end, so that N samples give N // hop_length + 1 frames.
            Otherwise half of `fft_size - hop_length` is reflected, and there is one frame fewer.
        power: 2 for the power spectrum, and 1 for the magnitude.
        epsilon: With `power=1`, this is added to the power before its root is taken.
        floor: Smaller energies are raised to this, before the natural logarithm.
        whisper_scaling: Drop the last frame, take log10, raise all values to at least 8 below the
            clip's peak, add 4 and divide by 4. Under `pad_to`, a clip is then padded with silence.
    """

    sample_rate: int = 16000
    fft_size: int = 400
    hop_length: int = 160
    window_length: int = 0
    num_mel_bins: int = 80
    low_freq: float = 0.0
    high_freq: float = 0.0
    mel_scale: str = "slaney"
    center: bool = True
    power: int = 2
    epsilon: float = 0.0
    floor: float = 1e-10
    whisper_scaling: bool = False

    def __post_init__(self) -> None:
        if self.power not in (1, 2):
            raise ValueError(f"power must be 1 or 2, not {self.power!r}")
        make_plain(self)
        check_sample_rate(self.sample_rate)
        check_choice("mel_scale", self.mel_scale, ("slaney", "htk"))
        check_positive(hop_length=self.hop_length, num_mel_bins=self.num_mel_bins, floor=self.floor)
        if not 0 <= self.window_length <= self.fft_size or self.hop_length > self.fft_size:
            raise ValueError(f"{self}: window_length and hop_length must not exceed fft_size")
        half = self.sample_rate / 2
        if not 0 <= self.low_freq < (self.high_freq or half) <= half:
            raise ValueError(f"{self} needs 0 <= low_freq < high_freq <= {half:g}")

    @classmethod
    def whisper(cls, num_mel_bins: int = 80) -> "Mel":
        """Whisper's features, at 16 kHz. From large-v3 on, the models take 128 bins."""
        return cls(num_mel_bins=num_mel_bins, whisper_scaling=True)

    @classmethod
    def vocos(cls) -> "Mel":
        """Vocos's features: 100 bins at 24 kHz. F5-TTS's differ only in a `floor` of 1e-5."""
        return replace(cls.bigvgan(), mel_scale="htk", center=True, epsilon=0.0, floor=1e-7)

    @classmethod
    def hifigan(cls) -> "Mel":
        """HiFi-GAN's features: 80 bins up to 8 kHz, at 22.05 kHz."""
        return replace(cls.bigvgan(), sample_rate=22050, num_mel_bins=80, high_freq=8000)

    @classmethod
    def bigvgan(cls) -> "Mel":
        """BigVGAN's features: 100 bins at 24 kHz."""
        return cls(
            sample_rate=24000,
            fft_size=1024,
            hop_length=256,
            num_mel_bins=100,
            center=False,
            power=1,
            epsilon=1e-9,
            floor=1e-5,
        )

    def num_frames(self, samples: Any, rate: int) -> Any:
        """The number of frames for so many samples; takes a number or an array."""
        if rate != self.sample_rate:
            raise ValueError(f"this Mel takes audio at {self.sample_rate} Hz, not {rate}")
        frames = (samples + 2 * self._edge - self.fft_size) // self.hop_length + 1
        if self.whisper_scaling:
            frames = frames - 1
        return np.maximum(frames, 0) * np.sign(samples)  # no samples give no frames

    def compute_into(
        self,
        out: np.ndarray,
        samples: np.ndarray,
        rate: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        """Like calling, but write to `out`, a float32 array of `num_frames` rows."""
        self._compute(out, np.asarray(samples, np.float32), zeros=0)

    @property
    def pads_with_silence(self) -> bool:
        return self.whisper_scaling

    def compute_padded_into(self, out: np.ndarray, samples: np.ndarray, padded: int) -> None:
        """Frames of pure silence are all alike, so the first is copied to the rest."""
        enough_for_silence = self.fft_size - self._edge + 2 * self.hop_length
        zeros = min(padded - len(samples), enough_for_silence)
        frames = int(self.num_frames(len(samples) + zeros, self.sample_rate))
        self._compute(out[:frames], samples, zeros)
        out[frames:] = out[frames - 1 : frames]

    def frame_format(self, rate: int) -> tuple[int, float]:
        return self.num_mel_bins, self.hop_length / self.sample_rate

    def settings(self) -> dict[str, Any]:
        return {"type": "mel", **asdict(self)}

    def _stored_name(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in asdict(self).items())
        return f"{type(self).__qualname__}({settings})"

    def _compute(self, out: np.ndarray, samples: np.ndarray, zeros: int) -> None:
        """The features of the samples with so many zeros after them."""
        if not len(out):
            return
        edge, ends = self._edge, samples
        if zeros:  # the edges need only the two ends, so the middle is not copied
            silence, head = np.zeros(zeros, np.float32), samples[: edge + 1]
            ends = np.concatenate([head, samples[len(head) :][-edge - 1 :], silence])
        left, right = mirrored_edges(ends, edge, edge, repeats_ends=False)
        if zeros:
            right = np.concatenate([silence, right])
        _filterbank(self).compute_into(out, left, samples, right)
        if self.whisper_scaling:
            np.maximum(out, out.max() - np.float32(_WHISPER_RANGE * math.log(10)), out=out)
            out *= np.float32(1 / (4 * math.log(10)))
            out += 1

    @property
    def _edge(self) -> int:
        return (self.fft_size if self.center else self.fft_size - self.hop_length) // 2


@lru_cache(maxsize=16)
def _filterbank(mel: Mel) -> Filterbank:
    length = mel.window_length or mel.fft_size
    window = np.pad(np.hanning(length + 1)[:-1], ((mel.fft_size - length) // 2, 0))
    band = mel.low_freq, mel.high_freq or mel.sample_rate / 2
    spaced = _slaney_edges if mel.mel_scale == "slaney" else _htk_edges
    edges = spaced(*band, mel.num_mel_bins + 2)
    triangles = triangles_between(edges, np.fft.rfftfreq(mel.fft_size, 1 / mel.sample_rate))
    if mel.mel_scale == "slaney":
        triangles *= 2 / (edges[2:] - edges[:-2])
    epsilon = mel.epsilon if mel.power == 1 else None
    return Filterbank(
        window, mel.hop_length, mel.fft_size, triangles, mel.floor, magnitude_epsilon=epsilon
    )


def _htk_edges(low: float, high: float, count: int) -> np.ndarray:
    return np.geomspace(700 + low, 700 + high, count) - 700


def _slaney_edges(low: float, high: float, count: int) -> np.ndarray:
    def to_mels(hertz: float) -> float:
        if hertz < _KNEE_HZ:
            return hertz * _KNEE_MELS / _KNEE_HZ
        return _KNEE_MELS + math.log(hertz / _KNEE_HZ) / _LOG_STEP

    mels = np.linspace(to_mels(low), to_mels(high), count)
    above_knee = _KNEE_HZ * np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, above_knee)
