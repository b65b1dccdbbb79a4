import itertools
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.pages import cards_of
from support.processes import run_ranks
from support.recordings import corpus_of_kind
from support.sets import RATE, imprint, lengths, signal

import streamload
from streamload import Chunks, Fbank, Gain, Loader, Mel, Mix, ShardDataset, SpecAugment, SpeedPerturb, show

STEP = 1 / 32768  # of the page's 16-bit audio


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grouped")
    streamload.index(corpus_of_kind("segments", folder, lengths(40, 0.3)), folder / "set", group_by="speaker", jobs=1)
    return folder / "set"


def rows_of(batch, name):
    if f"{name}_offsets" in batch:
        return np.split(batch[name].numpy(), batch[f"{name}_offsets"][1:-1].numpy())
    return [row[:length].numpy() for row, length in zip(batch[name], batch[f"{name}_lens"])]


def likeness(picture, features):
    return np.corrcoef(picture.ravel(), features.ravel())[0, 1]


def noisy(sample, rng):
    return sample | {"audio": sample["audio"] + rng.normal(0, 0.01, len(sample["audio"]))}


@pytest.mark.parametrize(
    "options",
    [
        {"max_duration": 3, "transforms": [SpeedPerturb(), Gain(), noisy]},
        {"batch_size": 4, "crop": 0.25},
        {"batch_size": 4, "chunks": Chunks(0.25)},
        {"pack": 250, "cost": "features"},
        {"batch_size": 2, "concat": 2, "pad_to": 2, "features": Mel.whisper()},
        {"batch_size": 2, "concat": 2, "group_by": "speaker"},
        {"batch_size": 4, "group_size": 2, "group_by": "speaker"},
        {"batch_size": 3, "virtual_ranks": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_page_has_the_loaders_features_and_the_audio_that_they_were_made_from(grouped, options):
    options = {"features": Fbank()} | options
    dataset, per_step = ShardDataset(grouped, **options), options.get("virtual_ranks", 1)
    shown = show(dataset)
    batches = list(itertools.islice(Loader(dataset, 0), 0, 3 * per_step, per_step))
    described = json.loads(json.dumps(shown.findings))["batches"]
    assert [one["ids"] for one in described] == [batch["id"] for batch in batches]
    assert [one["tensors"]["features"]["shape"] for one in described] == [[*b["features"].shape] for b in batches]
    assert not any("audio" in one["tensors"] for one in described)
    features = {name: row for batch in batches for name, row in zip(batch["id"], rows_of(batch, "features"))}
    cards = cards_of(shown)
    assert len(cards) >= 6
    for card in cards:
        assert likeness(card.pictures["features"], features[card.id]) > 0.98
        assert likeness(options["features"](card.sounds["audio"], RATE), features[card.id]) > 0.999


def test_batch_transforms_get_the_batch_that_they_always_get_and_their_masks_show(shards):
    seen = []

    def note_keys(batch, rng):
        seen.append(sorted(batch))
        return batch

    transforms = [note_keys, SpecAugment()]
    dataset = ShardDataset(shards, batch_size=4, features=Fbank(), bucket=False, batch_transforms=transforms)
    dataset.set_epoch(3)
    shown, batch = show(dataset), next(iter(dataset))
    assert seen[0] == seen[-1]
    lens = batch["features_lens"]
    assert shown.findings["batches"][0]["padding"] == pytest.approx(1 - lens.sum() / lens.max() / 4)
    for card, features in zip(cards_of(shown), rows_of(batch, "features")):
        assert likeness(card.pictures["features"], features) > 0.98


def test_rows_that_a_batch_transform_rearranges_keep_their_own_audio(shards):
    def reverse(batch, rng):
        return {"id": batch["id"][::-1], "inputs": batch["features"].flip(0).mT}

    shown = show(ShardDataset(shards, batch_size=2, features=Fbank(), batch_transforms=[reverse]))
    assert "as they were before" in shown.html and list(shown.findings["batches"][0]["tensors"]) == ["inputs"]
    for card in cards_of(shown):
        assert np.array_equal(card.sounds["audio"], signal(card.id, len(card.sounds["audio"]) / RATE))


def test_what_transforms_add_is_shown_for_tars_without_an_index(shards):
    def add(sample, rng):
        return {"audio": sample["audio"], "clean": sample["audio"] / 2, "text": np.array([7, 8, 9]), "turns": [1]}

    for card in cards_of(show(ShardDataset(sorted(shards.glob("*.tar")), batch_size=2, transforms=[add]))):
        assert np.allclose(card.sounds["clean"], card.sounds["audio"] / 2, atol=STEP) and "7 8 9" in card.text


def test_channels_and_further_fields_of_an_endless_mix(fielded, tmp_path):
    cards = cards_of(show(ShardDataset(Mix([fielded], endless=True), max_duration=3, channel="all")))
    stored = streamload.ShardSet(fielded)
    assert len(cards) > 6
    for card in cards:
        sample = stored[card.id]
        assert card.sounds.keys() == sample["sample_rates"].keys()
        assert all(np.array_equal(sound, sample[name]) for name, sound in card.sounds.items())

    pair = np.stack([signal("left", 0.5), signal("right", 0.5)])
    streamload.convert(iter([{"id": "a", "audio": streamload.Audio(pair, rate=RATE)}]), tmp_path, jobs=1)
    for source in (tmp_path, ShardDataset(tmp_path, pack=9000, cost="audio", channel="all")):
        assert np.array_equal(list(cards_of(show(source))[0].sounds.values()), pair)


class Drifting:
    """It has a state of its own, and draws from every global generator."""

    calls = 0

    def __call__(self, sample, rng):
        self.calls += 1
        return sample | {"drawn": (self.calls, random.random(), np.random.rand(), torch.rand(()).item())}


def test_showing_a_dataset_does_not_change_its_run(shards):
    def run(interrupt):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = Loader(ShardDataset(shards, max_duration=20, transforms=[Drifting()]), 0)
        batches = []
        for batch in loader:
            batches.append(imprint(batch))
            if len(batches) == 2:
                interrupt(loader.dataset)
        return batches, loader.state_dict()

    assert run(show) == run(lambda dataset: None)


def show_on_one_rank(rank, shards):
    shown = show(ShardDataset(shards, batch_size=2)).html if rank == 1 else None
    dist.barrier()
    return shown


def test_one_rank_of_a_group_can_show_a_dataset_alone(shards):
    assert run_ranks(show_on_one_rank, 2, shards)[1] == show(ShardDataset(shards, batch_size=2)).html


def test_wrong_arguments_are_refused(shards):
    dataset = ShardDataset(shards, batch_size=2)
    with pytest.raises(TypeError, match=r"pass loader\.dataset"):
        show(Loader(dataset, 0))
    with pytest.raises(ValueError, match="are for a set"):
        show(dataset, shards)
    with pytest.raises(ValueError, match="no audio or array to show"):
        show(ShardDataset(shards, batch_size=2, load=[]))


def test_audio_beyond_full_scale_plays_undistorted_and_states_its_range(shards):
    def as_integers(sample, rng):
        return sample | {"audio": sample["audio"] * 32768, "meta": {"mask": np.arange(3)}}

    for card in cards_of(show(ShardDataset(shards, batch_size=1, transforms=[as_integers]))):
        given = signal(card.id, len(card.sounds["audio"]) / RATE) * 32768
        assert np.allclose(card.sounds["audio"], given / abs(given).max(), atol=STEP)
        assert f"from {given.min():.5g} to {given.max():.5g}" in card.text and "mask [0 1 2]" in card.text


def test_features_that_hold_nan_say_so(shards):
    def spoil(batch, rng):
        batch["features"][:, 0, 0] = torch.nan
        return batch

    dataset = ShardDataset(shards, batch_size=1, features=Fbank(), batch_transforms=[spoil])
    assert "from nan to nan" in cards_of(show(dataset))[0].text
