"""The package's public names, arguments and flags as JSON, and a conversion whose identity is the same everywhere."""

import importlib
import inspect
import io
import json

import fsspec
import numpy as np
import soundfile
import typer

import streamload
from streamload.cli import app


def names(integrations=("icefall", "lightning", "transformers", "wenet")):
    """For each public function, class and method: its parameters as [name, kind, default], or None for a value."""
    found = {f"streamload.{name}": getattr(streamload, name) for name in streamload.__all__}
    for integration in integrations:
        module = importlib.import_module(f"streamload.integrations.{integration}")
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, owner in list(found.items()):
        for kind in owner.__mro__ if inspect.isclass(owner) else ():
            if kind.__module__.startswith("streamload"):
                public = (key for key in vars(kind) if key[0] != "_" or key in ("__call__", "__iter__"))
                found |= {f"{name}.{key}": getattr(owner, key) for key in public}
    return {name: _parameters(value) for name, value in sorted(found.items())}


def _parameters(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    """For each command: its arguments and options as [spellings, type, default]."""
    return {
        name: [
            [sorted(p.opts + p.secondary_opts), p.param_type_name, "required" if p.required else repr(p.default)]
            for p in command.params
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def wav(samples, rate):
    file = io.BytesIO()
    soundfile.write(file, np.asarray(samples, np.int16), rate, format="WAV")
    return file.getvalue()


def convert_in_memory(out):
    """A conversion knows its own output by its records, which hold paths. In `memory://`, those never differ."""
    store = fsspec.filesystem("memory")
    rows = [{"wav": f"{n}.wav", "text": f"text {n}", "offset": n / 100, "speaker": n} for n in range(4)]
    store.pipe({f"memory://pinned/{n}.wav": wav(np.arange(800) * n, 8000) for n in range(4)})
    store.pipe("memory://pinned/rows.jsonl", "\n".join(map(json.dumps, rows)).encode())
    try:
        return streamload.convert("memory://pinned/rows.jsonl", out, features="fbank", shard_size=0.5, seed=2, jobs=1)
    finally:
        store.rm("memory://pinned", recursive=True)
