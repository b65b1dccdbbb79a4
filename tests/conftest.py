import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def samples():
    """The folder of real recordings, which are not part of the repository."""
    folder = os.environ.get("STREAMLOAD_SAMPLES")
    if not folder:
        pytest.skip("STREAMLOAD_SAMPLES is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def ffmpeg():
    return shutil.which("ffmpeg") or pytest.skip("ffmpeg is not installed")
