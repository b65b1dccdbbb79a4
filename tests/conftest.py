import multiprocessing
import os
import shutil
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

# Many tests pass lambdas to workers. Those of other start methods ask for them.
multiprocessing.set_start_method("fork", force=True)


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


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """200 clips of 0.1 to 1 s in several shards. Tests that damage them take a copy."""
    from support.sets import lengths, make_shards

    return make_shards(tmp_path_factory.mktemp("plain"), lengths(200), suffix="flac")


@pytest.fixture(scope="session")
def fielded(tmp_path_factory):
    """The corpus of support/fields.py in several shards."""
    from support.fields import samples

    import streamload

    folder = tmp_path_factory.mktemp("fielded")
    streamload.convert(samples(), folder, shard_size=1, jobs=2)
    return folder
