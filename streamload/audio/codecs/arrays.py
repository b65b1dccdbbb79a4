"""Arrays to bytes and back: .npy keeps values exactly, and lilcom compresses features."""

import functools
import io
import math
import re
from itertools import accumulate, pairwise
from typing import Literal

import lilcom
import numpy as np
from lilcom_extension import decompress_float

from streamload.errors import DataError
from streamload.limits import MAX_DECODED_VALUES

NPY_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1024  # bytes, beyond which that of an array of numbers has only padding
# A header reads {'descr': '<f4', 'fortran_order': False, 'shape': (3, 80), }, in any order.
_DESCR = re.compile(rb"descr['\"]\s*:\s*['\"]([^'\"]*)")
_SHAPE = re.compile(rb"shape['\"]\s*:\s*\(([\d\s,L]*)\)")
_NUMBER_TYPE = re.compile(rb"[<>|=]?(b1|[iu][1248]|f[248]|c8|c16)")  # those that torch has too
_LILCOM_TICK = -5  # Lhotse's precision: errors of at most 1/64


def narrowed(values: np.ndarray) -> np.ndarray:
    """Integers in the smallest dtype that holds them: tokens below 65,536 take 2 bytes."""
    if values.dtype.kind not in "iu" or not values.size:
        return values
    low, high = int(values.min()), int(values.max())
    return values.astype(np.min_scalar_type(high if low >= 0 else min(low, -high - 1)), copy=False)


def as_dtype(values: np.ndarray, dtype: str | None) -> np.ndarray:
    """Floats may be rounded, but no value may wrap around, overflow or lose its fraction."""
    if dtype is None or values.dtype == dtype:
        return values
    if values.dtype.kind != "c" or np.dtype(dtype).kind == "c":
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
        if cast.dtype.kind in "fc":
            is_kept = np.array_equal(np.isfinite(cast), np.isfinite(values))
        else:
            is_kept = np.array_equal(cast, values)
        if is_kept:
            return cast
    raise DataError(f"the array holds values that {dtype} cannot; choose a wider dtype")


def save_npy(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(values), allow_pickle=False)
    return file.getvalue()


def load_npy(data: bytes, may_be_cut: bool = False) -> np.ndarray:
    """A read-only view of the values in `data`, or with `may_be_cut`, of the frames that it holds.

    `np.load` would allocate whatever a header claims, and its parser takes longer than decoding.
    """
    start = 10 if data[6:7] == b"\1" else 12  # later versions state the header's size in 4 bytes
    end = start + int.from_bytes(data[8:start], "little")
    try:
        shape, dtype, order = _parse_header(data[: min(end, _LONGEST_HEADER)])
        if may_be_cut and shape and (step := math.prod(shape[1:])):
            present = (len(data) - end) // (step * dtype.itemsize)
            shape = min(shape[0], present), *shape[1:]
        return np.frombuffer(data, dtype, math.prod(shape), end).reshape(shape, order=order)
    except (ValueError, OverflowError) as error:
        raise DataError(f"this is not a .npy array of numbers: {error}") from None


@functools.lru_cache(8192)  # a field's headers differ only in the length
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype, Literal["C", "F"]]:
    descr, dimensions = _DESCR.search(header), _SHAPE.search(header)
    if not header.startswith(NPY_MAGIC) or not descr or not dimensions:
        raise ValueError("its header is missing, damaged or that of a record array")
    if not _NUMBER_TYPE.fullmatch(descr[1]):
        pickled = "it holds pickled objects, which are never loaded"
        raise ValueError(pickled if b"O" in descr[1] else f"its dtype is {descr[1].decode()}")
    shape = tuple(int(size.rstrip(b"L")) for size in dimensions[1].replace(b",", b" ").split())
    return shape, np.dtype(descr[1].decode()), "F" if b"True" in header else "C"


def load_lilcom(data: bytes, chunk_sizes: str = "") -> np.ndarray:
    """One compressed array, or chunks of one whose sizes are listed as in "812,790"."""
    sizes = map(int, chunk_sizes.split(",")) if chunk_sizes else [len(data)]
    chunks = [data[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    try:
        if sum(math.prod(lilcom.get_shape(chunk)) for chunk in chunks) > MAX_DECODED_VALUES:
            raise ValueError(f"it states more than {MAX_DECODED_VALUES:,} values")
        return np.concatenate([lilcom.decompress(chunk) for chunk in chunks])
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"the lilcom data is damaged: {error}") from None


def encode_features(features: np.ndarray, codec: str) -> tuple[str, bytes]:
    """(suffix, bytes) for `codec`: lilcom or float16."""
    if codec == "lilcom":
        copy = np.array(features, np.float32)  # lilcom overwrites its input
        return "llc", lilcom.compress(copy, _LILCOM_TICK)
    if np.abs(features).max() > np.finfo(np.float16).max:
        raise DataError("the features are too large for float16; store them with lilcom")
    return "npy", save_npy(features.astype("<f2"))


def decode_array_into(data: bytes, out: np.ndarray) -> None:
    """Fill the contiguous `out` from .npy or lilcom. `lilcom.decompress` would cost a copy."""
    try:
        if data.startswith(NPY_MAGIC):
            out[...] = load_npy(data).reshape(out.shape)
        elif tuple(lilcom.get_shape(data)) != out.shape or decompress_float(data, out) != 0:
            raise ValueError(f"it does not have the shape {out.shape}")
    except ValueError as error:
        raise DataError(f"the array cannot be decoded: {error}") from None


def decode_array_stretch(data: bytes, first: int, out: np.ndarray) -> None:
    """Fill `out` with the frames from `first` on. lilcom can only decode them all."""
    try:
        if data.startswith(NPY_MAGIC):
            values = load_npy(data, may_be_cut=True).reshape(-1, *out.shape[1:])
        else:
            values = lilcom.decompress(data)
        out[...] = values[first : first + len(out)].reshape(out.shape)
    except ValueError as error:
        raise DataError(f"the array cannot be decoded: {error}") from None
