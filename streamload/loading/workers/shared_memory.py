"""Moving batches from workers to the training process without copying them.

Fresh shared memory for each batch costs more than decoding it, so each worker has a few slots in
one sparse file. A slot is taken by the worker, and freed by the training process when the last
tensor or view on it is gone. If the user holds on to so many batches that slots run short, further
ones are copied out on arrival.
"""

import contextlib
import copyreg
import ctypes
import io
import math
import mmap
import os
import pickle
import uuid
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import torch

from streamload.pipeline.collate import Shape
from streamload.storage.anonymous_file import anonymous_file

_JOB_BYTES = 1 << 23  # only the pages that a job fills take memory
_STATUS_BYTES = 1 << 12
_ALIGN = 1 << 16
# Smaller arrays travel in the message, so that keeping `audio_lens` does not hold a slot.
_SMALL = 1 << 14
_HELD = 6  # slots of each worker that the user may hold
_WITH_WORKER, _WITH_USER = 1, 2  # the values of a busy flag

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_arenas: "weakref.WeakValueDictionary[str, Arena]" = weakref.WeakValueDictionary()


class Arena:
    """The shared file: mailboxes for the job and for each worker, busy flags, and the slots."""

    def __init__(self, workers: int, prefetch: int, slot_bytes: int) -> None:
        self.name, self._owner = uuid.uuid4().hex, os.getpid()
        self.slots_each = prefetch + 2 + _HELD
        self._slots = workers * self.slots_each
        self._flags_at = _JOB_BYTES + workers * _STATUS_BYTES
        self.slot_bytes = _round_up(slot_bytes)
        self._descriptor: int | None = anonymous_file()
        try:
            self._map(resize=True)
        except OSError:  # a limit on address space or file size: batches go through the pipe
            self.slot_bytes = 0
            self._map(resize=True)
        _arenas[self.name] = self

    def __getstate__(self) -> dict[str, Any]:
        assert self._descriptor is not None
        shared = {
            name: value
            for name, value in self.__dict__.items()
            if name not in ("busy", "_header", "_slot_type")
        }
        return shared | {"_descriptor": DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_descriptor": state["_descriptor"].detach()}
        self._map(resize=False)

    def _map(self, resize: bool) -> None:
        """Not the mmap module, which would keep a descriptor open while any batch lives."""
        assert self._descriptor is not None
        self._first_slot = _round_up(self._flags_at + self._slots)
        size = self._first_slot + self._slots * self.slot_bytes
        if resize:
            os.ftruncate(self._descriptor, size)
        self._address = _libc.mmap(
            None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self._descriptor, 0
        )
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "cannot map memory for batches")
        weakref.finalize(self, _libc.munmap, self._address, size).atexit = False
        self._slot_type = ctypes.c_uint8 * self.slot_bytes
        header = (ctypes.c_uint8 * self._first_slot).from_address(self._address)
        self._header = memoryview(header).cast("B")
        self.busy = self._header[self._flags_at :][: self._slots]

    def mailbox(self, worker: int | None = None) -> "Mailbox":
        """The one for the job, or that of a worker's watchdog."""
        if worker is None:
            return Mailbox(self._header[:_JOB_BYTES], self)
        return Mailbox(self._header[_JOB_BYTES + worker * _STATUS_BYTES :][:_STATUS_BYTES], self)

    def address(self, slot: int) -> int:
        return self._address + self._first_slot + slot * self.slot_bytes

    def view(self, slot: int) -> Any:
        """A buffer on a slot's bytes, which lives as long as any array or tensor made from it."""
        owner = self._slot_type.from_address(self.address(slot))
        owner.arena = self  # type: ignore[attr-defined]
        return owner

    def release(self, slot: int) -> None:
        # A forked child's copy of a batch says nothing about the parent's.
        if os.getpid() == self._owner:
            self.busy[slot] = 0
            if self._descriptor is None:
                self._discard(slot)

    def close(self) -> None:
        """Call once the workers are gone. Batches that the user holds stay valid."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            for slot, holder in enumerate(self.busy):
                if holder != _WITH_USER:
                    self._discard(slot)

    def _discard(self, slot: int) -> None:
        if hasattr(mmap, "MADV_REMOVE"):
            _libc.madvise(self.address(slot), self.slot_bytes, mmap.MADV_REMOVE)


class Mailbox(NamedTuple):
    """Holds the last message that either side has posted."""

    memory: memoryview
    arena: Arena  # which keeps that memory mapped

    def post(self, message: bytes) -> None:
        self.memory[: len(message) + 4] = len(message).to_bytes(4, "little") + message

    def collect(self) -> bytes:
        return self.memory[4:][: int.from_bytes(self.memory[:4].tobytes(), "little")].tobytes()


class Sender:
    """A worker's side: memory for the batch being made, and the packet that carries it."""

    def __init__(self, arena: Arena, worker: int) -> None:
        self._arena = arena
        self._own = range(worker * arena.slots_each, (worker + 1) * arena.slots_each)
        # Slots that a transform still has a view on.
        self._in_use_here: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._slot: int | None = None
        self._used = 0

    def allocate(self, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """The arrays of one batch, in a slot as far as they fit."""
        self._slot = None  # any earlier attempt at this batch was given up
        arrays = []
        for shape, dtype in shapes:
            space = self._reserve(math.prod(shape) * np.dtype(dtype).itemsize)
            arrays.append(
                np.empty(shape, dtype) if space is None else space.view(dtype).reshape(shape)
            )
        return arrays

    def pack(self, message: object) -> "_Packet":
        """Pickled here, so that what cannot be is an error.

        In the queue's thread it would be a silent hang.
        """
        places: list[tuple[int, int]] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            if data.size < _SMALL:
                return True
            if not self._is_in_slot(data):
                if (space := self._reserve(data.size)) is None:
                    return True
                space[:], data = data, space
            assert self._slot is not None
            places.append((data.ctypes.data - self._arena.address(self._slot), data.size))
            return False

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, 5, buffer_callback=in_band)
        pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}
        pickler.dump(message)
        slot, self._slot = self._slot, None
        if places and slot is not None:
            self._arena.busy[slot] = _WITH_WORKER
        return _Packet((self._arena.name, slot, places, stream.getvalue()))

    def _is_in_slot(self, data: np.ndarray) -> bool:
        if self._slot is None:
            return False
        return 0 <= data.ctypes.data - self._arena.address(self._slot) < self._used

    def _reserve(self, size: int) -> np.ndarray | None:
        if self._slot is None:
            free = (
                slot
                for slot in self._own
                if not self._arena.busy[slot] and slot not in self._in_use_here
            )
            self._slot, self._used = next(free, None), 0
        if self._slot is None or self._used + size > self._arena.slot_bytes:
            return None
        if (owner := self._in_use_here.get(self._slot)) is None:
            owner = self._in_use_here[self._slot] = self._arena.view(self._slot)
        start, self._used = self._used, self._used + _round_up(size)
        return np.frombuffer(owner, np.uint8, size, start)


class _Packet:
    """Turns into its message as it leaves the queue, so one that is discarded frees its slot."""

    def __init__(self, contents: tuple[Any, ...]) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


def _unpack(name: str, slot: int, places: list[tuple[int, int]], data: bytes) -> Any:
    buffers: list[Any] = []
    if places:
        arena = _arenas[name]
        owner = arena.view(slot)
        memory = memoryview(owner)
        neighbours = arena.busy[slot - slot % arena.slots_each :][: arena.slots_each]
        crowded = bytes(neighbours).count(_WITH_USER) >= _HELD
        arena.busy[slot] = _WITH_USER
        weakref.finalize(owner, arena.release, slot).atexit = False
        buffers = [memory[at : at + size] for at, size in places]
        if crowded:
            buffers = list(map(bytearray, buffers))
    return pickle.loads(data, buffers=buffers)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # numpy lacks some of torch's types
        array: Any = tensor.contiguous().numpy()
        return _tensor, (array.shape, array.dtype.str, pickle.PickleBuffer(array))
    return tensor.clone().__reduce_ex__(5)


def _tensor(shape: tuple[int, ...], dtype: str, buffer: Any) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(buffer, dtype).reshape(shape))


def _round_up(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN
