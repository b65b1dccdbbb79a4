"""Sizes past which input is refused rather than read into memory."""

MAX_LINE_BYTES = 16 << 20  # one line of a manifest, or one sample's labels
MAX_MEMBER_BYTES = (4 << 30) - 1  # one encoded file or tar member
MAX_DECODED_SECONDS = 24 * 3600  # one recording
MAX_DECODED_VALUES = 1 << 31  # frames x channels of one recording
MAX_SHARD_SAMPLES = 1 << 26  # their index alone would take 5 GB

# Fast speech has about 25. Text that is denser than this is reported, but never refused.
MAX_CHARACTERS_PER_SECOND = 40
