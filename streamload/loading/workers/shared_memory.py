"""Moving batches from workers to the training process without copying them.

Fresh shared memory for each batch costs more than decoding it, so each worker has a few slots in
one sparse file. The slots lie far apart, and a process maps only as much of one as its batches have
needed. A slot is taken by the worker, and freed by the training process once the last tensor or
view on it is gone. If the user holds on to so many batches that slots run short, further ones are
copied out on arrival.

No Python code runs when a batch is dropped, since a Ctrl-C that came then would be lost.
"""

import contextlib
import copyreg
import ctypes
import io
import math
import mmap
import os
import pickle
import resource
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
_MAX_SLOT_BYTES = 1 << 32
_ALIGN = 1 << 16
# Smaller arrays travel in the message, so that keeping `audio_lens` does not hold a slot.
_SMALL = 1 << 14
_HELD = 6  # slots of each worker that the user may hold

_MAP_FIXED = 0x10
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]

_arenas: "weakref.WeakValueDictionary[str, Arena]" = weakref.WeakValueDictionary()

Place = tuple[int, int]  # the offset and size of an array's bytes in a slot


class Arena:
    """The shared file: mailboxes for the job and for each worker, busy flags, and the slots."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self.name = uuid.uuid4().hex
        self._slots_each = prefetch + 2 + _HELD
        slots = workers * self._slots_each
        flags_at = _JOB_BYTES + workers * _STATUS_BYTES
        self._flags = slice(flags_at, flags_at + slots)
        self._first_slot = _round_up(self._flags.stop)
        self.slot_bytes = _MAX_SLOT_BYTES  # what exceeds this goes through the pipe
        file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if file_limit != resource.RLIM_INFINITY:
            fitting = max(file_limit - self._first_slot, 0) // slots
            self.slot_bytes = min(self.slot_bytes, fitting - fitting % _ALIGN)
        self._descriptor = anonymous_file()
        os.ftruncate(self._descriptor, self._offset(slots))
        self._header = memoryview(_map(self._descriptor, 0, self._first_slot))
        self._mappings: dict[int, mmap.mmap] = {}
        self._lent: dict[int, weakref.ref[np.ndarray]] = {}  # slots that the user may still hold
        _arenas[self.name] = self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_descriptor": DupFd(self._descriptor), "_header": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_descriptor": state["_descriptor"].detach()}
        self._header = memoryview(_map(self._descriptor, 0, self._first_slot))

    @property
    def busy(self) -> memoryview:
        """For each slot, whether it holds a batch that is on its way or with the user."""
        return self._header[self._flags]

    def mailbox(self, worker: int | None = None) -> "Mailbox":
        """The one for the job, or that of a worker's watchdog."""
        if worker is None:
            return Mailbox(self._header[:_JOB_BYTES])
        return Mailbox(self._header[_JOB_BYTES + worker * _STATUS_BYTES :][:_STATUS_BYTES])

    def slots_of(self, worker: int) -> range:
        return range(worker * self._slots_each, (worker + 1) * self._slots_each)

    def view(self, slot: int, start: int, size: int) -> np.ndarray:
        """Bytes of a slot. The array lives as long as anything that is made from its `data`."""
        end = start + size
        if slot not in self._mappings or len(self._mappings[slot]) < end:
            # Views on the shorter mapping stay valid, and show the same pages as the longer one.
            length = min(1 << _round_up(end).bit_length(), self.slot_bytes)
            self._mappings[slot] = _map(self._descriptor, self._offset(slot), length)
        return np.frombuffer(self._mappings[slot], np.uint8, size, start)

    def receive(self, slot: int, places: list[Place]) -> Sequence[memoryview | bytearray]:
        """In the training process: the buffers of a batch that has arrived."""
        self.free_dropped_slots()
        view = self.view(slot, 0, max(start + size for start, size in places))
        buffers = [view.data[start : start + size] for start, size in places]
        held = self._lent.keys() & self.slots_of(slot // self._slots_each)
        self._lent[slot] = weakref.ref(view)
        return buffers if len(held) < _HELD else list(map(bytearray, buffers))

    def close(self) -> None:
        """Call once the workers are gone. Batches that the user holds stay valid."""
        self.free_dropped_slots()
        self._mappings.clear()
        for slot in range(len(self.busy)):
            # A batch that is held keeps the whole file, so the other slots give their memory back.
            if slot not in self._lent and hasattr(_libc, "fallocate"):
                extent = map(ctypes.c_int64, [self._offset(slot), self.slot_bytes])
                _libc.fallocate(self._descriptor, _PUNCH_HOLE, *extent)
        os.close(self._descriptor)
        self._descriptor = -1

    def free_dropped_slots(self) -> None:
        for slot in [slot for slot, view in self._lent.items() if view() is None]:
            del self._lent[slot]
            self.busy[slot] = False

    def _offset(self, slot: int) -> int:
        return self._first_slot + slot * self.slot_bytes


def _map(descriptor: int, offset: int, size: int) -> mmap.mmap:
    """A part of a file, laid over an anonymous mapping, which unmaps it when it is dropped.

    Given the file itself, the mmap module would keep a descriptor open while any batch lives.
    """
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(address, size, access, flags, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "cannot map memory for batches")
    return mapping


class Mailbox(NamedTuple):
    """Holds the last message that either side has posted."""

    memory: memoryview

    def post(self, message: bytes) -> None:
        self.memory[: len(message) + 4] = len(message).to_bytes(4, "little") + message

    def collect(self) -> bytes:
        return self.memory[4:][: int.from_bytes(self.memory[:4].tobytes(), "little")].tobytes()


class Sender:
    """A worker's side: memory for the batch being made, and the packet that carries it."""

    def __init__(self, arena: Arena, worker: int) -> None:
        self._arena, self._own = arena, arena.slots_of(worker)
        # By slot and offset. A transform may keep a view after its batch has gone.
        self._views: weakref.WeakValueDictionary[tuple[int, int], np.ndarray]
        self._views = weakref.WeakValueDictionary()
        self._slot: int | None = None
        self._used = 0

    def allocate(self, shapes: Sequence[Shape]) -> list[np.ndarray]:
        """The arrays of one batch, in a slot as far as they fit."""
        self._slot = None  # any earlier attempt at this batch was given up
        arrays = []
        for shape, dtype in shapes:
            space = self._reserve(math.prod(shape) * np.dtype(dtype).itemsize)
            if space is None:
                arrays.append(np.empty(shape, dtype))
            else:
                arrays.append(np.frombuffer(space.data, dtype).reshape(shape))
        return arrays

    def pack(self, message: object) -> "_Packet":
        """Pickled here, so that what cannot be is an error.

        In the queue's thread it would be a silent hang.
        """
        places: list[Place] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            place = self._place(np.frombuffer(buffer.raw(), np.uint8))
            if place:
                places.append(place)
            return not place

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, 5, buffer_callback=in_band)
        pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}
        pickler.dump(message)
        slot, self._slot = self._slot, None
        if places and slot is not None:
            self._arena.busy[slot] = True
        return _Packet((self._arena.name, slot, places, stream.getvalue()))

    def _place(self, data: np.ndarray) -> Place | None:
        """Where an array lies in the slot. One that a transform made is copied there first."""
        if data.size < _SMALL:
            return None
        for (slot, start), view in self._views.items():
            within = data.ctypes.data - view.ctypes.data
            if slot == self._slot and 0 <= within < view.size:
                return start + within, data.size
        if (space := self._reserve(data.size)) is None:
            return None
        space[:] = data
        return self._used - _round_up(data.size), data.size

    def _reserve(self, size: int) -> np.ndarray | None:
        if self._slot is None:
            viewed = {slot for slot, _ in self._views}
            free = (slot for slot in self._own if not self._arena.busy[slot] and slot not in viewed)
            self._slot, self._used = next(free, None), 0
        if self._slot is None or not size or self._used + size > self._arena.slot_bytes:
            return None
        view = self._views[self._slot, self._used] = self._arena.view(self._slot, self._used, size)
        self._used += _round_up(size)
        return view


class _Packet:
    """Turns into its message as it leaves the queue, so one that is discarded frees its slot."""

    def __init__(self, contents: tuple[Any, ...]) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._contents


def _unpack(name: str, slot: int, places: list[Place], data: bytes) -> Any:
    return pickle.loads(data, buffers=_arenas[name].receive(slot, places) if places else [])


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # numpy lacks some of torch's types
        array: Any = tensor.contiguous().numpy()
        return _tensor, (array.shape, array.dtype.str, pickle.PickleBuffer(array))
    return tensor.clone().__reduce_ex__(5)


def _tensor(shape: tuple[int, ...], dtype: str, buffer: Any) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(buffer, dtype).reshape(shape))


def _round_up(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN
