"""A fork while another thread holds one of storage's locks."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from benchmarks.range_server import RangeHandler, web_server
from support.processes import wait_until

from streamload.storage.location import Location
from streamload.storage.prefetch.cache import DiskCache
from streamload.storage.prefetch.ranges import File, Ranges
from streamload.storage.prefetch.read_ahead import ReadAhead

TAR = "shard-000000.tar"


def fork(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    return child


def succeeds(child):
    child.join(20)
    code = child.exitcode
    child.kill()
    return code == 0


def test_a_fork_does_not_inherit_the_lock_of_a_block_that_is_being_fetched(shards, tmp_path):
    has_forked = threading.Event()

    class Held(RangeHandler):
        def serve(self, path, fault):
            has_forked.wait(30)
            super().serve(path, fault)

    def read():
        assert cache.read_many(file, 0, [(0, 10)]) == [(shards / TAR).read_bytes()[:10]]

    with web_server(shards, handler=Held) as server, ThreadPoolExecutor(1) as pool:
        cache, file = DiskCache(str(tmp_path), 1e7), Location.of(f"{server.url}/{TAR}")
        fetching = pool.submit(read)
        assert wait_until(lambda: server.requests)
        child = fork(read)
        has_forked.set()
        fetching.result()
        assert succeeds(child) and len(server.requests) == 1


def test_a_forks_copy_of_a_reader_can_be_closed_and_refuses_to_read(shards):
    is_held, has_forked = threading.Event(), threading.Event()

    def spans():  # which `hurry` goes through under its lock
        is_held.set()
        has_forked.wait(30)
        yield file, 0, 10

    def use_and_close():
        with pytest.raises(RuntimeError, match="forked process"):
            reader.read((file, 0, 10))
        reader.close()

    with web_server(shards) as server, ThreadPoolExecutor(1) as pool:
        reader, file = ReadAhead(1e6, None), File(Location.of(f"{server.url}/{TAR}"), 0)
        reader.expect(Ranges(file, np.array([0]), np.array([10])))
        pool.submit(reader.hurry, spans())
        assert is_held.wait(30)
        child = fork(use_and_close)
        has_forked.set()
        assert succeeds(child) and reader.read((file, 0, 10)) == (shards / TAR).read_bytes()[:10]
        reader.close()


def test_a_fork_waits_until_a_stores_client_is_imported(tmp_path, monkeypatch):
    import fsspec

    (tmp_path / "slow_store.py").write_text(
        "import time\n"
        "from fsspec.implementations.memory import MemoryFileSystem\n"
        "time.sleep(0.5)\n"
        "class Store(MemoryFileSystem):\n"
        "    def cat_file(self, path, start, end): return b'data'[start:end]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    fsspec.register_implementation("slow", "slow_store.Store", clobber=True)

    def read():
        assert Location.of("slow://bucket/file").read() == b"data"

    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(read)
        assert wait_until(lambda: "slow_store" in sys.modules)
        assert succeeds(fork(read))
        importing.result()
