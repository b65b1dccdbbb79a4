"""A file without a name, which related processes can map to share memory."""

import os
import tempfile


def anonymous_file() -> int:
    """Its descriptor. On Linux, the file does not count against the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("streamload")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
