"""The errors that streamload raises about data, and the import of optional dependencies."""

import importlib
from types import ModuleType


class DataError(ValueError):
    """A corpus, shard or state is damaged, unsupported or not what the options say."""


class CorpusError(DataError):
    """A fault of a whole corpus, though it may show in one row. It is never skipped."""


class NoRangeError(CorpusError):
    """Audio is no byte range of a file, so it can be converted but not indexed."""


class StorageError(OSError):
    """Storage could not be reached. Unlike damage, this is never skipped."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(missing_extra(module, extra)) from error


def missing_extra(what: str, extra: str) -> str:
    return (
        f"{what} needs streamload's '{extra}' extra: "
        f'run pip install ".[{extra}]" in a clone of streamload'
    )
