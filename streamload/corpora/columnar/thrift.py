"""Thrift's compact protocol, in which parquet writes its footer and its pages' headers."""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BYTES, _LIST, _STRUCT = *range(1, 10), 12
_MAX_DEPTH = 16


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """A number in groups of seven bits, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("a number has no end")


def read_struct(data: bytes | memoryview, at: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """A struct's values by their fields' numbers, and the position after it. Strings are None."""
    fields: dict[int, Any] = {}
    field = 0
    while head := data[at]:
        step, kind, at = head >> 4, head & 15, at + 1
        field += step
        if not step:
            field, at = _read_value(data, at, _I16, depth)
        if kind in (_TRUE, _FALSE):
            fields[field] = kind == _TRUE
        else:
            fields[field], at = _read_value(data, at, kind, depth)
    return fields, at + 1


def _read_value(data: bytes | memoryview, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if kind in (_I16, _I32, _I64):
        zigzag, at = read_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind == _BYTES:
        size, at = read_varint(data, at)
        return None, at + size
    if kind == _STRUCT and depth < _MAX_DEPTH:
        return read_struct(data, at, depth + 1)
    if kind == _LIST and depth < _MAX_DEPTH:
        count, kind, at = data[at] >> 4, data[at] & 15, at + 1
        if count == 15:
            count, at = read_varint(data, at)
        items = []
        for _ in range(count):
            item, at = _read_value(data, at, kind, depth + 1)
            items.append(item)
        return items, at
    if kind in (_TRUE, _FALSE, _BYTE, _DOUBLE):  # of which only the size matters here
        return data[at], at + (8 if kind == _DOUBLE else 1)
    raise ValueError("its metadata holds an unknown type")
