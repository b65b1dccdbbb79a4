"""What a `Loader` delivers: batches, epochs, ranks and statistics."""

import math
import pickle
import time

import numpy as np
import pytest
import soundfile
import torch
from support.processes import run_ranks
from support.sets import RATE, ids, imprint, lengths, loader, make_corpus, make_shards, signal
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


def test_the_datasets_epoch_holds_for_each_pass_that_it_is_set_before(shards):
    running, passes = loader(shards), []
    for epoch in (3, 3, 0, 0):
        running.dataset.set_epoch(epoch)
        passes.append(ids(running))
    assert passes[0] == passes[1] != passes[2] == passes[3]
    resumed = loader(shards)
    resumed.load_state_dict(running.state_dict())
    resumed.dataset.set_epoch(0)  # as some trainers do
    assert ids(resumed) == ids(running) != passes[3]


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


def test_a_superseded_iterator_fails_rather_than_ends(shards):
    running = loader(shards, 1)
    old = iter(running)
    next(old)
    assert len(ids(running)) == 200
    with pytest.raises(RuntimeError, match="newer"):
        next(old)


def test_iterating_leaves_the_global_generator_alone(shards):
    state = torch.get_rng_state()
    list(loader(shards, 1, transforms=[streamload.Gain()]))
    assert torch.equal(state, torch.get_rng_state())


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
