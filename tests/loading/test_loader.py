import gc
import math
import os
import pickle
import resource
import signal as signals
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import soundfile
import torch
from support.processes import run_ranks, wait_until
from support.sets import RATE, ids, imprint, lengths, loader, make_corpus, make_shards, signal
from threadpoolctl import threadpool_info
from torch.utils.data import DataLoader

import streamload

ALL = [f"utt{number:04d}" for number in range(200)]


def test_a_batch_is_a_plain_dict(shards):
    batch = next(iter(loader(shards, 1)))
    assert type(batch) is dict and set(batch) == {"id", "text", "meta", "audio", "audio_lens", "filler"}
    assert batch["audio"].dtype == torch.float32 and batch["audio"].is_contiguous() and batch["filler"] is False
    assert batch["audio"].shape == (len(batch["id"]), batch["audio_lens"].max())
    number = int(batch["id"][0][3:])
    assert (batch["text"][0], batch["meta"][0]) == (
        " ".join(["word"] * (1 + number % 7)),
        {"speaker": f"s{number % 5}"},
    )


def test_the_loader_is_no_dataloader_and_has_no_length(shards):
    assert not isinstance(loader(shards), DataLoader) and not hasattr(loader(shards), "__len__")


def test_each_full_pass_moves_on_and_a_peek_does_not(shards):
    running, fixed = loader(shards, 2), loader(shards, 2)
    next(iter(running))
    for epoch in range(3):
        fixed.set_epoch(epoch)
        assert ids(running) == ids(fixed)


def test_the_datasets_epoch_is_followed_too(shards):
    by_dataset, by_loader = loader(shards), loader(shards)
    by_dataset.dataset.set_epoch(3)
    by_loader.set_epoch(3)
    assert ids(by_dataset) == ids(by_loader) != ids(loader(shards))


def test_validation_order_is_the_same_in_every_epoch(shards):
    validation = loader(shards, 2, shuffle=False)
    assert ids(validation) == ids(validation) != []


def test_item_cap_and_quadratic_penalty(shards):
    assert max(len(batch["id"]) for batch in loader(shards, max_items=5)) == 5
    for batch in loader(shards, quadratic_duration=0.5):
        seconds = batch["audio"].shape[1] / RATE
        assert len(batch["id"]) * (seconds + seconds**2 / 0.5) <= 8


def _epochs_on_a_rank(rank, init, shards, method):
    early = streamload.ShardDataset(shards, max_duration=8)
    own = streamload.Loader(early, 1, multiprocessing_context=method, persistent_workers=True)
    stock = DataLoader(early, batch_size=None, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    init()
    results = [[imprint(batch) for batch in own] for _ in range(2)]
    for epoch in range(2):
        early.set_epoch(epoch)
        results.append([imprint(batch) for batch in stock])
    late = loader(shards, 1, {"multiprocessing_context": method if rank else "fork"})
    return [*results, [imprint(batch) for batch in late]]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_methods_with_a_loader_built_before_or_after_the_process_group(shards, method):
    for rank, results in enumerate(run_ranks(_epochs_on_a_rank, 2, shards, method, init=False)):
        expected = loader(shards, rank=rank, world_size=2)
        first, second = ([imprint(batch) for batch in expected] for _ in range(2))
        assert results == [first, second, first, second, first]


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
def test_the_launchers_variables_are_read_when_iteration_starts(shards, monkeypatch, names):
    early = loader(shards, 1)
    monkeypatch.setenv(names[0], "1")
    monkeypatch.setenv(names[1], "3")
    assert ids(early) == ids(loader(shards, rank=1, world_size=3))


def test_a_pickled_dataset_still_follows_set_epoch(shards):
    dataset = pickle.loads(pickle.dumps(streamload.ShardDataset(shards, max_duration=8)))
    stock = DataLoader(dataset, batch_size=None, num_workers=1, persistent_workers=True)
    first = ids(stock)
    dataset.set_epoch(1)
    assert ids(stock) != first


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


def test_a_script_that_exits_mid_epoch_is_silent(shards):
    code = f"""
import streamload
dataset = streamload.ShardDataset({str(shards)!r}, max_duration=4)
loaders = [streamload.Loader(dataset, 1, persistent_workers=persistent) for persistent in (False, True)]
iterators = [iter(loader) for loader in loaders]
batches = [next(iterator) for iterator in iterators]
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_superseded_iterator_fails_rather_than_ends(shards):
    running = loader(shards, 1)
    old = iter(running)
    next(old)
    assert len(ids(running)) == 200
    with pytest.raises(RuntimeError, match="newer"):
        next(old)


def _die(sample, rng):
    if sample["id"] == "utt0007":
        os.kill(os.getpid(), signals.SIGKILL)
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


def test_iterating_leaves_the_global_generator_alone(shards):
    state = torch.get_rng_state()
    list(loader(shards, 1, transforms=[streamload.Gain()]))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
def test_pin_memory_gives_the_same_batches(shards):
    assert list(map(imprint, loader(shards, 1, {"pin_memory": True}))) == list(map(imprint, loader(shards)))


def _under_tight_limits(rank, shards):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    kept = list(loader(shards, 4, max_duration=60))
    return max(len(batch["id"]) for batch in kept), len(ids(kept)), len(list(loader(shards, 2, max_items=5)))


def test_few_descriptors_are_enough_for_large_batches_and_many_shards(tmp_path):
    many = make_shards(tmp_path, [0.02] * 2200, shard_size=0.02)
    assert len(list(many.glob("*.tar"))) > 256
    ((largest, total, small_batches),) = run_ranks(_under_tight_limits, 1, many)
    assert largest >= 500 and total == 2200 and small_batches >= 440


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


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name, rate, levels in (("low", 8000, [0.2]), ("high", 48000, [0.2]), ("stereo", 16000, [0.1, 0.5])):
        soundfile.write(
            folder / f"{name}.wav", np.outer(np.sin(2 * np.pi * 440 * np.arange(rate) / rate), levels), rate
        )
        (folder / f"{name}.txt").write_text(name)
    streamload.convert(folder, folder / "shards", jobs=1)
    return folder / "shards"


def test_mixed_rates_and_channels_are_refused_at_start_up(mixed):
    with pytest.raises(streamload.DataError, match=r"\[8000, 16000, 48000\].*sample_rate="):
        loader(mixed, channel="mix")
    for channel in (None, 2):
        with pytest.raises(streamload.DataError, match="1 or 2 channels"):
            loader(mixed, sample_rate=RATE, channel=channel)


@pytest.mark.parametrize(("channel", "level"), [("mix", 0.3), (1, 0.5)])
def test_mixed_rates_and_channels_are_made_alike_on_request(mixed, channel, level):
    (batch,) = loader(mixed, sample_rate=RATE, channel=channel)
    assert batch["audio_lens"].tolist() == [RATE] * 3
    tone = np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)
    for text, row in zip(batch["text"], batch["audio"].numpy()):
        assert np.abs(row - tone * (level if text == "stereo" else 0.2))[200:-200].max() < 1e-3


@pytest.mark.parametrize(("codec", "error"), [("lilcom", 1 / 64 + 1e-4), ("float16", 1 / 128)])
def test_stored_features_match_computed_ones(tmp_path, codec, error):
    both = make_shards(tmp_path, lengths(20), features="fbank", feature_codec=codec)
    seconds = dict(zip(ALL, lengths(20)))
    assert "audio" in next(iter(loader(both, load="audio")))
    for options, tolerance in (({}, error), ({"features": streamload.Fbank()}, 1e-5)):
        for batch in loader(both, 1, **options):
            assert "audio" not in batch
            for name, rows, length in zip(batch["id"], batch["features"].numpy(), batch["features_lens"].tolist()):
                assert np.abs(rows[:length] - streamload.Fbank()(signal(name, seconds[name]), RATE)).max() <= tolerance
                assert (rows[length:] == np.float32(math.log(1e-10))).all()


def test_a_set_without_audio_refuses_what_needs_it(tmp_path):
    only = make_shards(tmp_path, [0.5], features="fbank", audio="none")
    with pytest.raises(streamload.DataError, match="features only"):
        loader(only, transforms=[streamload.SpeedPerturb()])


def test_stats_count_what_was_delivered(shards):
    counted = loader(shards, 2, features=streamload.Fbank(), transforms=[streamload.Gain()], min_sample_duration=0.3)
    batches, stats = list(counted), counted.stats()
    assert (stats["batches"], stats["samples"]) == (len(batches), len(ids(batches)))
    assert stats["filtered"] == sum(seconds < 0.3 for seconds in lengths(200)) == 200 - stats["samples"]
    real, padded = (
        sum(int(f(b)) for b in batches)
        for f in (lambda b: b["features_lens"].sum(), lambda b: b["features"][..., 0].numel())
    )
    assert stats["padding"] == pytest.approx(1 - real / padded)
    assert all(stats[f"{stage}_seconds"] > 0 for stage in ("plan", "read", "decode", "features", "transforms"))
    assert 0 < stats["wait_share"] <= 1 and {type(value) for value in stats.values()} == {int, float}


def test_a_starved_loop_is_told_once_why(shards):
    def slow(batch, rng):
        time.sleep(0.08)
        return batch

    with pytest.warns(UserWarning, match="waits for data.*in transforms; raise num_workers") as caught:
        list(loader(shards, 1, max_duration=3, batch_transforms=[slow]))
    assert len([warning for warning in caught if "waits" in str(warning.message)]) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"max_duration": 0},
        {"rank": 1},
        {"rank": 2, "world_size": 2},
        {"on_error": "stop"},
        {"channel": "left"},
        {"max_items": -1},
    ],
)
def test_bad_options_are_named(shards, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        loader(shards, **options)


def test_a_folder_that_is_no_set_is_explained(tmp_path):
    make_corpus(tmp_path, [0.1])
    with pytest.raises(streamload.DataError, match="streamload convert"):
        loader(tmp_path)
