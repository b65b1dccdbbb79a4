"""Paths and URLs as text."""

import os
import re

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def is_remote(url: str) -> bool:
    return _SCHEME.match(url) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def absolute(location: str | os.PathLike[str]) -> str:
    """A URL as it is, or a local path made absolute."""
    text = os.fspath(location).removeprefix("file://")
    return text if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def join(folder: str, name: str) -> str:
    """`name` inside `folder`, unless it is absolute. A web address keeps its query string."""
    if is_remote(name) or name.startswith("/"):
        return name
    if not is_remote(folder):
        return os.path.join(folder, name)
    path, mark, query = folder.partition("?") if is_http(folder) else (folder, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


def redact(text: str) -> str:
    """Remove user names, passwords and query strings from the URLs in a message. A shell command keeps no options."""
    if text.startswith("pipe:"):
        words = text[5:].split()
        text = "pipe:" + " ".join(words[:1] + [word for word in words[1:] if ".tar" in word or ".tgz" in word])
    return _QUERY.sub("", _USER.sub("", text))
