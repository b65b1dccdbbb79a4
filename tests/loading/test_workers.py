"""Worker processes: their errors, their stalls, interrupts, pinning and their end."""

import _thread
import gc
import itertools
import multiprocessing
import operator
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from support.processes import wait_until
from support.sets import ids, imprint, loader
from threadpoolctl import threadpool_info
from torch.utils.data import DataLoader

from streamload.loading.workers import supervisor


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
