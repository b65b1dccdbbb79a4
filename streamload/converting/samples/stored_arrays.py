"""Arrays that a corpus already holds: decoding them, and cutting out a sample's part."""

import math
from itertools import accumulate, pairwise

import lilcom
import numpy as np

from streamload.corpora.record import StoredFeatures
from streamload.errors import DataError
from streamload.limits import MAX_DECODED_VALUES


def load_lilcom(data: bytes, chunk_sizes: str = "") -> np.ndarray:
    ends = (
        accumulate(map(int, chunk_sizes.split(",")), initial=0) if chunk_sizes else (0, len(data))
    )
    chunks = [data[start:end] for start, end in pairwise(ends)]
    try:
        if sum(math.prod(lilcom.get_shape(chunk)) for chunk in chunks) > MAX_DECODED_VALUES:
            raise ValueError(f"it states more than {MAX_DECODED_VALUES:,} values")
        return np.concatenate([lilcom.decompress(chunk) for chunk in chunks])
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"the lilcom data is damaged: {error}") from None


def select(matrix: np.ndarray, stored: StoredFeatures) -> np.ndarray:
    """The rows and columns that belong to the sample, as float32."""
    if matrix.ndim != 2:
        raise DataError(
            f"the features have the shape {matrix.shape}, where (frames, values) was expected"
        )
    part = matrix[stored.first_row :][: stored.rows]
    if stored.codec == "kaldi" and stored.key:
        first, last = map(int, stored.key.split(":"))
        if last >= matrix.shape[1]:
            raise DataError(
                f"columns {stored.key} are asked for, but the features have {matrix.shape[1]}"
            )
        part = part[:, first : last + 1]
    missing = 0 if stored.rows is None else stored.rows - len(part)
    # Rounding explains a few missing frames.
    if not part.size or not 0 <= missing <= (3 if stored.codec == "kaldi" else 1):
        raise DataError(
            f"{stored.rows or 'all'} frames from frame {stored.first_row} are asked for, "
            f"but the features have {len(matrix)}"
        )
    if missing and stored.codec != "kaldi":  # Lhotse repeats the last frame; Kaldi goes without
        part = np.concatenate([part, part[-1:]])
    return np.array(part, np.float32, order="C")
