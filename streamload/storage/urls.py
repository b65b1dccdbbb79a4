"""What a URL tells by its text alone."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def redact(text: str) -> str:
    """Remove user names, passwords and query strings from the URLs in a text."""
    return _QUERY.sub("", without_login(text))


def without_secrets(url: str) -> str:
    """A path, a URL or a `pipe:` command, as it may be shown."""
    if url.startswith("pipe:"):  # any option of a command may be a secret
        program, *words = url.removeprefix("pipe:").split() or [""]
        tars = [word for word in words if ".tar" in word or ".tgz" in word]
        return redact(" ".join([f"pipe:{program}", *tars]))
    return redact(url)


def without_login(text: str) -> str:
    return _USER.sub("", text)


def store_of(url: str) -> str:
    """The scheme with the host or bucket, such as s3://speech."""
    return redact("/".join(url.split("/", 3)[:3]))
