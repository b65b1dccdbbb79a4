"""The memory, descriptors and address space that workers and their batches take."""

import gc
import os
import resource
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support.processes import run_ranks, wait_until
from support.sets import ids, imprint, loader, make_shards

import streamload


@pytest.mark.parametrize("persistent", [False, True])
def test_kept_batches_and_views_stay_intact(shards, persistent):
    expected = loader(shards, 0, max_duration=2)
    keeping = loader(shards, 1, {"persistent_workers": persistent}, max_duration=2)
    kept, views = list(keeping), [batch["audio"][1:].numpy() for batch in keeping]
    list(keeping)
    del keeping
    gc.collect()
    assert list(map(imprint, kept)) == list(map(imprint, expected))
    assert all(np.array_equal(view, batch["audio"][1:]) for view, batch in zip(views, expected, strict=True))


def test_buffers_are_reused_once_a_batch_is_dropped(shards):
    addresses = [batch["audio"].data_ptr() for batch in loader(shards, 1, max_duration=2)]
    assert len(addresses) > 50 and len(set(addresses)) <= 5


def _footprint():
    me = psutil.Process()
    return len(me.children()), threading.active_count(), me.num_fds()


def test_an_abandoned_iterator_leaves_nothing_behind(shards, capfd):
    abandoned = loader(shards, 2)
    gc.collect()
    before = _footprint()
    for batch in abandoned:  # noqa: B007
        break
    assert wait_until(lambda: all(now <= was for now, was in zip(_footprint(), before)), 5), (_footprint(), before)
    assert batch["audio"].abs().sum() > 0 and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("persistent", [False, True])
def test_resources_level_off_over_30_epochs(shards, persistent):
    running, marks = loader(shards, 2, {"persistent_workers": persistent}), {}
    for epoch in range(30):
        running.set_epoch(epoch)
        for step, _ in enumerate(running):
            if step == 3 and epoch % 3:
                break
        if epoch in (8, 29):
            time.sleep(0.2)  # DataLoader's queue threads end on their own
            family = [psutil.Process(), *psutil.Process().children()]
            marks[epoch] = _footprint(), sum(process.memory_info().rss for process in family)
    assert all(now <= was for now, was in zip(marks[29][0], marks[8][0]))
    assert marks[29][1] < marks[8][1] + 30e6


def test_a_persistent_worker_does_not_grow_with_each_pass(tmp_path):
    def add_pid(batch, rng):
        return batch | {"pid": os.getpid()}

    codes = ({"codes": streamload.Array(np.arange(5 + number % 9), rate=50)} for number in range(4000))
    streamload.convert(codes, tmp_path, jobs=1)
    running = loader(tmp_path, 1, {"persistent_workers": True}, max_duration=40, batch_transforms=[add_pid])
    sizes = []
    for epoch in range(30):
        running.set_epoch(epoch)
        sizes.append(psutil.Process(next(iter(running))["pid"]).memory_full_info().uss)
    assert sizes[-1] - sizes[9] < 4e6


def _under_tight_limits(rank, shards):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    kept = list(loader(shards, 4, max_duration=60))
    return max(len(batch["id"]) for batch in kept), len(ids(kept)), len(list(loader(shards, 2, max_items=5)))


def test_few_descriptors_are_enough_for_large_batches_and_many_shards(tmp_path):
    many = make_shards(tmp_path, [0.02] * 2200, shard_size=0.02)
    assert len(list(many.glob("*.tar"))) > 256
    ((largest, total, small_batches),) = run_ranks(_under_tight_limits, 1, many)
    assert largest >= 500 and total == 2200 and small_batches >= 440


def _is_shared(tensor):
    regions = (region.addr.split("-") for region in psutil.Process().memory_maps(False) if "streamload" in region.path)
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in regions)


def _under_limit(rank, shards, limit, allowed):
    running = loader(shards, 3, max_duration=None, batch_size=25)
    in_use = psutil.Process().memory_info().vms if limit == resource.RLIMIT_AS else 0
    resource.setrlimit(limit, (in_use + allowed, resource.getrlimit(limit)[1]))
    return [(imprint(batch), _is_shared(batch["audio"])) for batch in running]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("limit", "allowed", "is_shared"),
    [(resource.RLIMIT_AS, 1 << 30, True), (resource.RLIMIT_FSIZE, 1 << 27, True), (resource.RLIMIT_FSIZE, 9e6, False)],
    ids=["ulimit -v", "ulimit -f", "ulimit -f with no room for slots"],
)
def test_batches_without_a_duration_fit_a_clusters_limits(shards, limit, allowed, is_shared):
    expected = [(imprint(batch), is_shared) for batch in loader(shards, 3, max_duration=None, batch_size=25)]
    assert run_ranks(_under_limit, 1, shards, limit, int(allowed)) == [expected]


def _add_targets(batch, rng):
    """Of very different sizes, so that a slot grows while a batch is in it."""
    return batch | {name: batch["audio"].repeat(1, int(rng.integers(1, 20))) for name in ("first", "second")}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_slots_grow_to_hold_what_transforms_add(shards):
    by_worker, in_place = (loader(shards, workers, batch_transforms=[_add_targets]) for workers in (1, 0))
    for batch, expected in zip(by_worker, in_place, strict=True):
        for name in ("audio", "first", "second"):
            assert torch.equal(batch[name], expected[name]) and _is_shared(batch[name])


def test_a_view_that_a_transform_keeps_stays_intact(shards):
    kept = []

    def keep_first(batch, rng):
        if not kept:
            kept.extend([batch["audio"][1:], batch["audio"][1:].clone()])
        return batch | {"is_intact": torch.equal(*kept)}

    assert all(batch["is_intact"] for batch in loader(shards, 1, batch_transforms=[keep_first]))


def test_a_small_dev_shm_and_four_jobs_on_a_read_only_corpus(tmp_path):
    corpus = make_shards(tmp_path, [20.0] * 100, shard_size=16)
    code = f"""
import os, streamload
children = []
for seed in range(4):
    if not (pid := os.fork()):
        batches = list(streamload.Loader(streamload.ShardDataset({str(corpus)!r}, max_duration=1200, seed=seed), 1))
        os._exit(len({{name for batch in batches for name in batch["id"]}}))
    children.append(pid)
print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children])
"""
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && mount -o bind,ro "$1" "$1" || exit 77; exec "$2" -c "$3"'
    if sys.platform != "linux" or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    command = ["unshare", "--mount", "sh", "-c", script, "sh", corpus, sys.executable, code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "[100, 100, 100, 100]", done.stderr
