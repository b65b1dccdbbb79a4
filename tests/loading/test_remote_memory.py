"""How much of a remote set workers hold, and the warning for a node that cannot hold it."""

import itertools
import platform
import time
import warnings

import psutil
import pytest
from benchmarks.generated import repeated
from benchmarks.range_server import web_server
from support.processes import wait_until
from support.sets import imprint, lengths, loader, make_shards

from streamload import Mix
from streamload.pipeline import options
from streamload.pipeline.sources import node_memory


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """1 GB of WAV, as links to 20 MB."""
    return repeated(make_shards(tmp_path_factory.mktemp("held"), lengths(40, 1, 30), shard_size=32), 50)


def wait_until_quiet(server):
    before = None
    while before != (before := server.sent):
        time.sleep(0.15)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's heaps")
def test_a_worker_takes_little_more_than_its_buffer(large):
    def peak(source, steps):
        sizes, others = [], set(psutil.Process().children())
        for step, _ in enumerate(itertools.islice(loader(source, 1, max_duration=100, buffer_mb=200), steps)):
            if step % 50 == 5:
                wait_until_quiet(server)
            (worker,) = set(psutil.Process().children()) - others
            sizes.append(worker.memory_info().rss - worker.memory_info().shared)
        return max(sizes)

    with web_server(large) as server:
        assert 0.85 * 200e6 < peak(server.url, 220) - peak(large, 10) < 1.15 * 200e6


def test_reading_ahead_grows_with_the_first_batches(large):
    with web_server(large) as server:
        batches, sent = iter(loader(server.url, max_duration=100, buffer_mb=200)), []
        for _ in range(4):
            next(batches)
            wait_until_quiet(server)
            sent.append(server.sent)
        assert sent[0] < 40e6 and sent[1] < 110e6
        assert wait_until(lambda: server.sent > 150e6)


@pytest.mark.parametrize("shaping", [{}, {"virtual_ranks": 4}])
def test_by_default_a_ranks_workers_share_their_memory_and_give_the_same_batches(shards, monkeypatch, shaping):
    monkeypatch.setattr(options, "_HELD_BY_RANK", 0.4e6)
    shaping, ahead = shaping | {"max_duration": 2}, {}
    expected = list(map(imprint, loader(shards, 2, buffer_mb=2000, **shaping)))
    for name, buffer in ("default", {}), ("passed", {"buffer_mb": 2000}):
        with web_server(shards) as server:
            batches = map(imprint, loader(server.url, 2, **buffer, **shaping))
            first = next(batches)
            wait_until_quiet(server)
            ahead[name] = server.sent
            assert [first, *batches] == expected
            assert server.sent < 1.1 * sum(path.stat().st_size for path in shards.iterdir())
    assert ahead["default"] < 0.8e6 < 2e6 < ahead["passed"]


def warnings_at_start(source, **given):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(loader(source, **{"max_duration": 200, "rank": 0, "world_size": 4} | given)))
    return [str(one.message) for one in caught if "on this node" in str(one.message)]


def test_a_node_that_cannot_hold_its_workers_draws_a_warning(large, shards, monkeypatch):
    monkeypatch.setattr(node_memory, "memory_limit", lambda: 1.5e9)
    with web_server(large) as server, web_server(shards) as small:
        assert not warnings_at_start(server.url)  # the other ranks are on other nodes
        monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2)")
        assert warnings_at_start(server.url)
        monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "1")  # whose task is torchrun
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
        (message,) = warnings_at_start(server.url)
        assert "4 x 1 workers may need 2." in message and "gives them 1.5 GB" in message
        assert warnings_at_start([f"{server.url}/{number}.tar" for number in range(50)], max_duration=30)
        assert not warnings_at_start(server.url, buffer_mb=50)
        assert not warnings_at_start(server.url, max_duration=30, world_size=3)
        assert not warnings_at_start(large)
        assert not warnings_at_start(Mix([small.url], endless=True))
        assert not warnings_at_start([f"{small.url}/shard-000000.tar"], world_size=1)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "5000", "other/memory.max": "1"}),
        ("0::/", {"memory.max": "5000"}),
        ("5:cpu:/a\n4:memory:/docker/seen-from-outside", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_the_lowest_limit_of_the_cgroups_counts(tmp_path, groups, files):
    assert node_memory.memory_limit(tmp_path) == psutil.virtual_memory().total
    for name, text in ({f"sys/fs/cgroup/{n}": t for n, t in files.items()} | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert node_memory.memory_limit(tmp_path) == 5000
