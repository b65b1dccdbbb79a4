"""Worker processes: their memory, their errors, their stalls and their end."""

import _thread
import gc
import itertools
import multiprocessing
import operator
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from support.processes import run_ranks, wait_until
from support.sets import ids, imprint, loader, make_shards
from threadpoolctl import threadpool_info
from torch.utils.data import DataLoader

import streamload
from streamload.loading.workers import supervisor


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
    codes = ({"codes": streamload.Array(np.arange(5 + number % 9), rate=50)} for number in range(4000))
    streamload.convert(codes, tmp_path, jobs=1)
    running = loader(tmp_path, 1, {"persistent_workers": True}, max_duration=40, batch_transforms=[_pid])
    sizes = []
    for epoch in range(30):
        running.set_epoch(epoch)
        sizes.append(psutil.Process(next(iter(running))["pid"]).memory_full_info().uss)
    assert sizes[-1] - sizes[9] < 4e6


def test_a_script_that_exits_mid_epoch_is_silent(shards):
    code = """
import glob, sys, streamload
def refers_to_the_globals(): pass  # so that they outlive the modules
sources = sys.argv[1], sorted(glob.glob(sys.argv[1] + "/*.tar"))
datasets = [streamload.ShardDataset(source, max_duration=4) for source in sources]
loaders = [streamload.Loader(datasets[0], 1, persistent_workers=persistent) for persistent in (False, True)]
loaders += [streamload.Loader(dataset, 0) for dataset in datasets]
iterators = [iter(iterable) for iterable in loaders + datasets]
batches = [next(iterator) for iterator in iterators]
"""
    done = subprocess.run([sys.executable, "-c", code, shards], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture
def interruptible():
    """A process that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("is_last", [False, True], ids=["during a pass", "after its workers have gone"])
def test_ctrl_c_is_not_lost_when_a_batch_is_freed(shards, interruptible, is_last):
    batches = iter(loader(shards, 1))
    batch, _ = next(batches), next(batches)
    if is_last:
        batches.close()
    with pytest.raises(KeyboardInterrupt):
        # No Python code runs between these two calls, so the signal is pending during the second.
        list(map(operator.methodcaller("__call__"), [_thread.interrupt_main, batch.clear]))
        time.sleep(0.01)


@pytest.mark.parametrize("steps", [2, None], ids=["during a pass", "between passes"])
def test_persistent_workers_outlast_a_notebooks_interrupt(shards, interruptible, steps):
    running = loader(shards, 2, {"persistent_workers": True}, batch_transforms=[_pid])
    pids = {batch["pid"] for batch in itertools.islice(running, steps)}
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    batches = list(running)
    assert len(set(ids(batches))) == 200 and {batch["pid"] for batch in batches} == pids


def test_an_interrupt_ends_a_stuck_persistent_worker_and_the_next_pass_is_whole(shards, interruptible):
    was_stuck = multiprocessing.Event()

    def get_stuck_once(batch, rng):
        if not was_stuck.is_set():
            was_stuck.set()
            time.sleep(0.3)
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(600)
        return batch

    running = loader(shards, 1, {"persistent_workers": True, "timeout": 20}, batch_transforms=[get_stuck_once])
    with pytest.raises(KeyboardInterrupt):
        list(running)
    assert len(set(ids(running))) == 200


def _die(sample, rng):
    if sample["id"] == "utt0007":
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


def _fail(sample, rng):
    if sample["id"] == "utt0007":
        raise ZeroDivisionError("bad luck")
    return sample


def test_a_killed_worker_is_an_error(shards):
    with pytest.raises(RuntimeError, match=r"(?s)worker \(pid.*rank 0, epoch 0"):
        list(loader(shards, 2, transforms=[_die]))


def test_a_workers_exception_says_where_it_happened(shards):
    with pytest.raises(
        ZeroDivisionError, match=r"(?s)worker process \d.*bad luck.*_fail.*\.tar, sample \d+ \('utt0007'\)"
    ):
        list(loader(shards, 2, transforms=[_fail]))


def test_what_cannot_be_sent_is_an_error_and_no_hang(shards):
    with pytest.raises(Exception, match=r"pickle|local object"):
        list(loader(shards, 1, batch_transforms=[lambda batch, rng: batch | {"function": lambda: 0}]))


def test_workers_use_one_compute_thread(shards):
    def threads(batch, rng):
        return batch | {"threads": {pool["num_threads"] for pool in threadpool_info()}}

    assert next(iter(loader(shards, 1, batch_transforms=[threads])))["threads"] == {1}


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_pin_memory_gives_the_same_batches(shards):
    assert list(map(imprint, loader(shards, 1, {"pin_memory": True}))) == list(map(imprint, loader(shards)))


@pytest.fixture
def accelerator(monkeypatch):
    """Enough of a GPU for DataLoader to run its pinning thread."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())


def test_the_pinning_thread_delivers_the_same_batches(shards, accelerator):
    pinned = list(loader(shards, 2, {"pin_memory": True}))
    assert list(map(imprint, pinned)) == list(map(imprint, loader(shards, 2)))


class _CannotBeUnpickled:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_pinning_thread_is_an_error(shards, accelerator):
    transforms = [lambda sample, rng: sample | {"note": _CannotBeUnpickled()}]
    with pytest.raises(RuntimeError, match="Pin memory thread exited"):
        list(loader(shards, 1, {"pin_memory": True, "timeout": 30}, transforms=transforms))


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


def test_pin_memory_holds_without_workers(shards):
    if torch.accelerator.is_available():
        assert next(iter(loader(shards, 0, {"pin_memory": True})))["audio"].is_pinned()
    else:
        with pytest.warns(UserWarning, match="pin_memory"):
            assert Counter(ids(loader(shards, 0, {"pin_memory": True}))) == Counter(ids(loader(shards)))


@pytest.fixture
def stalled(shards, tmp_path):
    """A set whose tars are pipes that nobody writes to."""
    copy = shutil.copytree(shards, tmp_path / "stalled")
    for tar in copy.glob("*.tar"):
        tar.unlink()
        os.mkfifo(tar)
    return copy


def test_a_stalled_read_draws_a_warning_and_then_the_timeout(stalled, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_WARNING_SECONDS", 3)
    named = r"worker 0 of rank 0 \(pid \d+\) is reading .*stalled/shard-\d+\.tar"
    with pytest.warns(UserWarning, match=f"no batch has come for .*{named}"), pytest.raises(TimeoutError, match=named):
        list(loader(stalled, 1, {"timeout": 4.5}))


def _pid(batch, rng):
    return batch | {"pid": os.getpid()}


def test_a_stopped_worker_is_named_and_ended(shards):
    batches = iter(loader(shards, 2, {"timeout": 3}, max_duration=1, batch_transforms=[_pid]))
    _, pid = next(batches), next(batches)["pid"]
    time.sleep(0.3)  # so that it is idle, and holds no lock of the queue
    os.kill(pid, signal.SIGSTOP)
    with pytest.raises(TimeoutError, match=rf"worker 1 of rank 0 \(pid {pid}\) is stopped"):
        list(batches)
    assert wait_until(lambda: _is_gone(pid))


def test_a_worker_that_delivers_is_never_looked_into(shards):
    def slow_and_audited(batch, rng):
        looks = []
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and looks.append(event))
        time.sleep(1.2)  # more than two of the watchdog's pulses
        return batch | {"looks": len(looks)}

    options = {"multiprocessing_context": "fork"}
    assert next(iter(loader(shards, 1, options, batch_transforms=[slow_and_audited])))["looks"] == 0


@pytest.mark.filterwarnings("always:no batch has come")
def test_looking_into_a_worker_keeps_none_of_its_data_alive(shards, monkeypatch):
    has_looked = multiprocessing.Event()

    def hold_data():
        data = np.zeros(1)
        has_looked.wait(60)
        return weakref.ref(data)

    def stall(batch, rng):
        gc.disable()
        return batch | {"is_freed": hold_data()() is None}

    monkeypatch.setattr(supervisor, "_FIRST_WARNING_SECONDS", 0.3)
    monkeypatch.setattr(warnings, "showwarning", lambda text, *_: "in wait" in str(text) and has_looked.set())
    batch = next(iter(loader(shards, 1, {"multiprocessing_context": "fork"}, batch_transforms=[stall])))
    assert has_looked.is_set() and batch["is_freed"]


def _is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("loading", ["streamload.Loader(dataset, 2)", "DataLoader(dataset, None, num_workers=2)"])
def test_a_blocked_worker_does_not_outlive_its_parent(stalled, loading):
    imports = "import streamload, sys; from torch.utils.data import DataLoader"
    code = f"{imports}; dataset = streamload.ShardDataset(sys.argv[1], max_duration=8); list({loading})"
    with subprocess.Popen([sys.executable, "-c", code, stalled]) as parent:
        try:
            children = psutil.Process(parent.pid).children
            assert wait_until(lambda: len(children()) == 2, 60)
            pids = [child.pid for child in children()]
            time.sleep(1)
        finally:
            parent.kill()
    assert wait_until(lambda: all(map(_is_gone, pids)), 10)


def _stuck_after_one_batch(batch, rng, made=[]):  # noqa: B006
    if made:
        time.sleep(600)
    made.append(True)
    return _pid(batch, rng)


def test_workers_that_are_stuck_when_a_pass_is_left_are_ended(shards):
    batches = iter(loader(shards, 2, batch_transforms=[_stuck_after_one_batch]))
    pids = [next(batches)["pid"], next(batches)["pid"]]
    batches.close()
    assert all(map(_is_gone, pids))


def test_the_timeout_covers_a_persistent_worker_that_is_stuck_in_an_abandoned_pass(shards):
    running = loader(shards, 1, {"persistent_workers": True, "timeout": 2}, batch_transforms=[_stuck_after_one_batch])
    pid = next(iter(running))["pid"]
    with pytest.raises(TimeoutError, match=rf"\(pid {pid}\) is in _stuck_after_one_batch"):
        next(iter(running))


def test_an_error_that_is_kept_keeps_no_worker(shards):
    pids = set()
    with pytest.raises(ZeroDivisionError) as kept:
        pids.update(batch["pid"] for batch in loader(shards, 2, transforms=[_fail], batch_transforms=[_pid]))
    assert kept.tb and pids and not any(map(psutil.pid_exists, pids))


def test_a_timeout_reaches_the_thread_that_waits_and_no_other(stalled):
    list(DataLoader([0], num_workers=1))  # from now on, torch raises in the main thread if a worker is killed
    with ThreadPoolExecutor(1) as other_thread:
        error = other_thread.submit(list, loader(stalled, 1, {"timeout": 0.5})).exception(60)
    assert isinstance(error, TimeoutError)


@pytest.mark.filterwarnings("error:no batch has come")
def test_a_filter_can_make_the_warning_an_error(stalled, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_WARNING_SECONDS", 0.1)
    with pytest.raises(UserWarning, match="worker 0 of rank 0"):
        list(loader(stalled, 1))
