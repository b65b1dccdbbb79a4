"""Waiting out an outage, and not waiting for a wrong address."""

import email.utils
import itertools
import multiprocessing
import pickle
import threading
import time
import types

import numpy as np
import pytest
from benchmarks.range_server import web_server
from support.processes import free_port, wait_until
from support.sets import imprint, loader

import streamload
from streamload.storage.location import Location
from streamload.storage.prefetch.cache import DiskCache
from streamload.storage.prefetch.ranges import File, Ranges
from streamload.storage.prefetch.read_ahead import ReadAhead
from streamload.storage.remote import retry

TAR = "shard-000000.tar"


@pytest.fixture
def clock(monkeypatch):
    """Pauses in this thread take no real time, so that the real defaults can be tested."""
    clock = types.SimpleNamespace(pauses=[], monotonic=lambda: 1000 + sum(clock.pauses))
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry._thread, "closed", types.SimpleNamespace(wait=clock.pauses.append), raising=False)
    return clock


@pytest.mark.parametrize("fault", [429, 500, "hang up"])
def test_five_minutes_are_waited_out_and_six_are_not(shards, clock, caplog, fault):
    with web_server(shards) as server:
        file = Location.of(f"{server.url}/{TAR}?signature=hunter2")
        data = file.read()
        server.fault = lambda path, number: fault if sum(clock.pauses) < 300 else None
        assert file.read() == data
        assert 300 <= sum(clock.pauses) <= 315 and len(set(clock.pauses)) == len(clock.pauses) < 40
        assert 4 <= caplog.text.count(f"cannot reach {server.url}/{TAR}") <= 6
        assert "answers again after 3" in caplog.messages[-1] and "hunter2" not in caplog.text

        server.fault = lambda path, number: fault
        clock.pauses.clear()
        with pytest.raises(streamload.StorageError, match=r"after \d+ tries"):
            pickle.loads(pickle.dumps(file)).read()
        assert 330 <= sum(clock.pauses) < 360


def test_a_wrong_address_or_credential_fails_within_seconds(shards, clock):
    with pytest.raises(streamload.StorageError, match="Connection refused"):
        loader(f"http://127.0.0.1:{free_port()}")
    with web_server(shards, lambda path, number: 502) as server, pytest.raises(streamload.StorageError, match="502"):
        loader(server.url)
    assert sum(clock.pauses) < 2 * 9
    for status in (401, 403):
        with web_server(shards, lambda path, number, status=status: status) as server:
            with pytest.raises(streamload.StorageError, match=str(status)):
                loader(server.url)
            assert len(server.requests) == 1


def test_retry_after_is_honoured_from_the_first_request(shards, clock):
    asked = ["40", email.utils.formatdate(time.time() + 100, usegmt=True), "soon", "86400"]
    with web_server(shards, lambda path, n: (429, {"Retry-After": asked[n]}) if n < len(asked) else None) as server:
        assert Location.of(f"{server.url}/{TAR}").exists()
    seconds, date, malformed, day = clock.pauses
    assert 40 <= seconds <= 45 and 90 <= date <= 105 and malformed < 2 and 330 <= day <= 335


def test_a_rate_limit_is_waited_out_until_its_reset(shards, clock):
    limits = {"RateLimit": '"api";r=7;t=290, "resolvers";r=0;t=228'}
    with web_server(shards, lambda path, number: None if number else (429, limits)) as server:
        assert Location.of(f"{server.url}/{TAR}").exists()
    assert len(clock.pauses) == 1 and 228 <= clock.pauses[0] <= 233


@pytest.mark.parametrize("retries", [0, 3, 60])
def test_retries_counts_the_further_tries_whatever_their_time(shards, clock, retries):
    with web_server(shards, lambda path, number: 500 if number else None) as server:
        file = Location.of(f"{server.url}/{TAR}", {"retries": retries})
        file.read()
        with pytest.raises(streamload.StorageError, match="500"):
            file.read()
        assert len(server.requests) == 1 + 1 + retries


@pytest.mark.parametrize("source", ["", TAR])
def test_an_outage_as_workers_start_changes_nothing(shards, monkeypatch, source):
    """Without an index, only the workers of the first epoch have reached the server."""
    for name, seconds in [("FIRST_PAUSE", 0.02), ("LONGEST_PAUSE", 0.1), ("START_SECONDS", 0)]:
        monkeypatch.setattr(retry, name, seconds)
    with web_server(shards) as server:
        remote, local = loader(f"{server.url}/{source}", 1), loader(shards / source, 1)
        assert list(map(imprint, remote)) == list(map(imprint, local))
        recovery = len(server.requests) + 6
        server.fault = lambda path, number: "hang up" if number < recovery else None
        assert list(map(imprint, remote)) == list(map(imprint, local))
        assert len(server.requests) > recovery


def test_a_spawned_process_tells_its_parent_what_it_reached(shards, clock):
    with web_server(shards, lambda path, number: 500 if 1 <= number <= 20 else None) as server:
        file = Location.of(f"{server.url}/{TAR}")
        child = multiprocessing.get_context("spawn").Process(target=file.read, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0 and file.exists() and sum(clock.pauses) > 100


def announce(file, cache=None):
    """A reader that expects 80 ranges, and those ranges."""
    reader, file = ReadAhead(1e6, cache), File(file, 0)
    reader.expect(Ranges(file, np.arange(80) * 5000, np.full(80, 5000)))
    return reader, [(file, number * 5000, 5000) for number in range(80)]


def asked_for(server):
    ranges = [wanted.removeprefix("bytes=").split("-") for _, wanted, _ in server.requests]
    return sum(int(last) + 1 - int(first) for first, last in ranges)


def test_a_failed_read_ahead_is_tried_again_when_needed(shards):
    with web_server(shards, lambda path, number: 500) as server:
        reader, spans = announce(Location.of(f"{server.url}/{TAR}", {"retries": 0}))
        assert wait_until(lambda: asked_for(server) == 400_000)
        with pytest.raises(streamload.StorageError, match="500"):
            reader.read(spans[0])
        server.fault = lambda path, number: None
        assert b"".join(map(reader.read, spans[1:])) == (shards / TAR).read_bytes()[5000:400_000]
        assert server.sent == 395_000
        reader.close()


def test_closing_ends_the_wait(shards):
    with web_server(shards, lambda path, number: (503, {"Retry-After": "200"})) as server:
        before = set(threading.enumerate())
        reader, _ = announce(Location.of(f"{server.url}/{TAR}"))
        threads = [thread for thread in set(threading.enumerate()) - before if thread.name == "streamload-read"]
        assert threads and wait_until(lambda: server.requests)
        reader.close()
        assert wait_until(lambda: not any(thread.is_alive() for thread in threads))


def test_sharers_of_a_cache_do_not_wait_out_an_outage_one_after_another(shards, tmp_path, clock, monkeypatch):
    ticks = itertools.count(0, 400)  # as if another process had held the block's lock for so long
    monkeypatch.setattr("streamload.storage.prefetch.cache.time", types.SimpleNamespace(monotonic=lambda: next(ticks)))
    with web_server(shards, lambda path, number: 503) as server:
        with pytest.raises(streamload.StorageError, match="503"):
            DiskCache(str(tmp_path), 1e7).read_many(Location.of(f"{server.url}/{TAR}"), 0, [(0, 10)])
        assert len(server.requests) == 1


def test_a_worker_that_waits_for_its_reading_thread_names_the_file(shards):
    with web_server(shards, lambda path, number: (503, {"Retry-After": "200"})) as server:
        named = rf"is reading {server.url}/{TAR} \(in wait at"
        with pytest.raises(TimeoutError, match=named):
            list(loader(f"{server.url}/{TAR}", 1, {"timeout": 3}))
