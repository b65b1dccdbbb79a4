"""What the speed suite measures. Every loader reads its settings from here, so that all do the same work."""

from dataclasses import dataclass

SPEEDS = (0.9, 1.0, 1.1)
AUGMENTED_SHARE = 0.5  # of the samples get reverberation; as many, drawn apart, get noise
SNR_DB = (10, 20)
FREQ_MASKS, FREQ_WIDTH, TIME_MASKS, TIME_WIDTH, MAX_TIME_SHARE = 2, 27, 10, 100, 0.15
WHISPER_BATCH, WHISPER_SECONDS = 32, 30
PACK = 8192  # frames of codec tokens
LOADERS = {"lhotse": "Lhotse", "webdataset": "WebDataset", "streamload": "streamload"}


@dataclass(frozen=True)
class Workload:
    title: str
    corpus: str  # a key of corpus.SIZES
    stored: str  # a key of corpus.STORED
    features: str | None = None  # "fbank" or "whisper", computed while loading
    augmented: bool = False
    is_stereo: bool = False  # and is mixed to mono
    warm: bool = True  # whether the shards are in the page cache
    peers: tuple[str, ...] = ("lhotse", "webdataset")


RECIPES = {
    "fbank": Workload("FLAC to fbank", "long", "flac", "fbank"),
    "augmented": Workload("Augmented fbank", "half", "flac", "fbank", augmented=True),
    "mp3": Workload("MP3 to fbank", "mp3", "mp3", "fbank"),
    "opus": Workload("Opus to fbank", "opus", "opus", "fbank"),
    "opus48": Workload("48 kHz stereo Opus to fbank", "opus48", "opus", "fbank", is_stereo=True),
    "whisper": Workload("FLAC to Whisper's mel", "half", "flac", "whisper"),
    "tokens": Workload("Packed codec tokens", "tokens", "codes"),
}
PLAIN = {
    "flac": Workload("FLAC", "long", "flac"),
    "wav": Workload("WAV", "long", "wav"),
    "lilcom": Workload("lilcom features", "long", "lilcom"),
    "short": Workload("FLAC, short clips", "short", "flac"),
}
WORKLOADS = {
    **RECIPES,
    **PLAIN,
    "float16": Workload("float16 features", "long", "float16", peers=()),  # compare it with the peers' lilcom
    "flac-cold": Workload("FLAC, cold", "long", "flac", warm=False),
}
