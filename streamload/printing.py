"""How public objects print: as the call that makes them, without defaults or secrets."""

import functools
import inspect
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from streamload.storage.urls import redact, without_secrets

_MOST_ENTRIES, _MOST_CHARACTERS = 8, 200
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def call_text(kind: type, arguments: Mapping[str, Any]) -> str:
    """A call of `kind` with those of the arguments that it takes.

    >>> call_text(Gain, {"db": (-6.0, 6.0), "p": 0.5, "self": gain})
    'Gain(p=0.5)'
    """
    shown = []
    for name, parameter in inspect.signature(kind).parameters.items():
        if name not in arguments or _is_default(arguments[name], parameter.default):
            continue
        text = "..." if name == "storage_options" else _text(arguments[name])
        is_named = parameter.default is not parameter.empty
        shown.append(f"{name}={text}" if is_named else text)
    return f"{kind.__name__}({', '.join(shown)})"


class PrintsAsCall:
    """Its arguments are attributes of their names, or `__init__` sets `_call` to a `call_text`."""

    _call = ""

    def __repr__(self) -> str:
        return self._call or call_text(type(self), vars(self))


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, int | float) and type(default) in (int, float, bool):
        return value == default
    return value is default or (isinstance(value, str | tuple) and _text(value) == _text(default))


def _text(value: Any) -> str:
    if isinstance(value, PrintsAsCall):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return repr(_shortened(without_secrets(os.fsdecode(value))))
    if isinstance(value, list | tuple | dict):
        return _entries(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
        return f"<array of {tuple(shape)}>"
    if isinstance(value, functools.partial):
        return f"partial({_text(value.func)}, ...)"
    if inspect.isroutine(value):
        return getattr(value, "__name__", "<function>")
    if type(value).__repr__ is object.__repr__:
        return f"{type(value).__name__}(...)"
    return _shortened(" ".join(_ADDRESS.sub("", redact(repr(value))).split()))


def _entries(values: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> str:
    first = itertools.islice(values, _MOST_ENTRIES)
    if isinstance(values, dict):
        brackets, texts = "{}", [f"{_text(key)}: {_text(values[key])}" for key in first]
    else:
        brackets, texts = "[]" if isinstance(values, list) else "()", list(map(_text, first))
    if len(values) > len(texts):
        texts.append(f"... {len(values) - len(texts):,} more")
    comma = "," if isinstance(values, tuple) and len(values) == 1 else ""
    return f"{brackets[0]}{', '.join(texts)}{comma}{brackets[1]}"


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}...{text[-half:]}"
