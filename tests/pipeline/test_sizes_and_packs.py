"""`batch_size`, `pad_to`, `pack` and `stack`, through real workers."""

import json

import numpy as np
import pytest
import torch
from support.fields import SECONDS, assert_same, expected
from support.processes import cli
from support.sets import RATE, ids, lengths, loader, make_shards, signal

import streamload
from streamload import Array, Audio, Loader, Mix, ShardDataset

ALL = [f"utt{number:04d}" for number in range(200)]


def shaped(source, workers=0, **options):
    return Loader(ShardDataset(source, **options), workers)


def tars(shards):
    return sorted(shards.glob("*.tar"))


@pytest.mark.parametrize("source", [str, tars])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_batch_but_a_workers_last_has_the_size(shards, source, drop_last):
    running = shaped(source(shards), 2, batch_size=7, drop_last=drop_last, buffer_mb=0.3)
    batches = list(running)
    short = [at for at, batch in enumerate(batches) if len(batch["id"]) != 7]
    assert len(set(ids(batches))) == len(ids(batches)) == 200 - running.stats()["dropped"]
    assert not short and 0 < running.stats()["dropped"] < 14 if drop_last else 1 <= len(short) <= 2


def test_batches_of_a_size_are_of_like_length_and_ranks_take_equal_steps(shards, tmp_path):
    running = shaped(shards, batch_size=10)
    assert len(list(running)) == 20 and running.stats()["padding"] < 0.08
    unequal = make_shards(tmp_path, [0.1] * 100 + [1.0] * 100, shuffle=False)
    assert {shaped(unequal, batch_size=5, shuffle=False, rank=r, world_size=4).num_batches() for r in range(4)} == {10}


def test_a_mix_keeps_its_shares_of_time_under_batch_size(shards, tmp_path):
    short = make_shards(tmp_path, [0.1] * 100, prefix="short")
    names = ids(shaped(Mix({shards: 3, short: 1}, hours=120 / 3600), batch_size=8))
    assert sum(name.startswith("short") for name in names) == pytest.approx(300, abs=3)


def test_max_duration_still_bounds_batches_of_a_size(shards):
    with pytest.raises(streamload.DataError, match=r"allows with batch_size=10.*max_sample_duration=0\.5\b"):
        shaped(shards, batch_size=10, max_duration=5)
    assert all(b["audio"].numel() <= 5 * RATE for b in shaped(shards, batch_size=10, max_duration=5, crop=0.5))


def _unchanged(sample, rng):
    return sample


@pytest.mark.parametrize("transforms", [[], [_unchanged]])
def test_pad_to_gives_few_shapes_within_the_budget(fielded, transforms):
    batches = list(loader(fielded, max_duration=3, pad_to=0.4, padding={"codes": -1}, transforms=transforms))
    assert sorted(ids(batches)) == sorted(SECONDS)
    for batch in batches:
        width = batch["other"].shape[1] / 24000
        assert width in (0.4, 0.8, 1.2) and width * len(batch["id"]) <= 3
        assert 0 <= width - batch["other_lens"].max() / 24000 <= 0.4
        assert (batch["audio"].shape[1], batch["codes"].shape[1]) == (round(width * RATE), round(width * 75))
        assert all((row[n:] == -1).all() for row, n in zip(batch["codes"], batch["codes_lens"]))


def test_pad_to_fills_a_budget_that_is_its_multiple(tmp_path):
    shards = make_shards(tmp_path, [0.1] * 6 + [0.07] * 6)
    batches = loader(shards, max_duration=0.3, pad_to=0.1, features=streamload.Mel.vocos())
    assert [batch["features"].shape for batch in batches] == [(3, 10, 100)] * 4


def unpacked(batch):
    names = [key.removesuffix("_offsets") for key in batch if key.endswith("_offsets")]
    found = {name: {} for name in batch["id"]}
    for field in names:
        offsets = batch[f"{field}_offsets"]
        assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(batch[field]))
        assert offsets.diff().tolist() == batch[f"{field}_lens"].tolist()
        for name, values in zip(batch["id"], batch[field].split(offsets.diff().tolist()), strict=True):
            found[name] |= {field: values.numpy()} if len(values) else {}
    return found


@pytest.mark.parametrize("transforms", [[], [_unchanged]])
def test_packs_hold_every_field_without_padding(fielded, transforms):
    running = shaped(fielded, 2, pack=400, cost="codes", transforms=transforms)
    batches = list(running)
    assert all(len(batch["codes"]) <= 400 for batch in batches) and running.stats()["padding"] == 0
    assert len(ids(batches)) == len(SECONDS)
    assert_same({k: v for batch in batches for k, v in unpacked(batch).items()}, {n: expected(n) for n in SECONDS})


@pytest.mark.parametrize("source", [str, tars])
def test_waveforms_pack_after_speed_and_resampling(shards, source):
    options = {"sample_rate": 8000, "transforms": [streamload.SpeedPerturb((0.7, 1.3))], "buffer_mb": 1}
    batches = list(shaped(source(shards), pack=90_000, **options))
    sizes = [len(batch["audio"]) for batch in batches]
    assert sorted(ids(batches)) == ALL and max(sizes) <= 90_000 and np.mean(sizes[:-1]) > 0.98 * 90_000


def test_packed_channels_and_features(tmp_path):
    stereo = {str(n): np.stack([signal(f"{n}{side}", 0.2 + n / 10) for side in "lr"]) for n in range(3)}
    streamload.convert(({"id": n, "audio": Audio(v, rate=RATE)} for n, v in stereo.items()), tmp_path)
    options = {"channel": "all", "features": streamload.Fbank(), "load": ["audio"], "cost": "features"}
    (batch,) = shaped(tmp_path, pack=90, **options)
    assert np.array_equal(batch["audio"], np.concatenate([stereo[name] for name in batch["id"]], axis=1))
    right = np.concatenate([streamload.Fbank()(stereo[name][1], RATE) for name in batch["id"]])
    assert np.array_equal(batch["features"][1], right)
    (masked,) = shaped(tmp_path, pack=90, batch_transforms=[streamload.SpecAugment(time_warp=3)], **options)
    assert masked["features"].shape == (2, 90, 80) and not torch.equal(masked["features"], batch["features"])


@pytest.fixture(scope="module")
def speech_and_text(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tokens"), np.random.default_rng(0)

    def tokens(count, rate=None):
        return Array(rng.integers(0, 50, count), rate=rate)

    speech = ({"id": f"s{n}", "codes": tokens(rng.integers(5, 40), 25), "words": tokens(4)} for n in range(300))
    streamload.convert(speech, folder / "speech", jobs=1)
    streamload.convert(({"id": f"t{n}", "words": tokens(rng.integers(2, 20))} for n in range(300)), folder / "text")
    return folder / "speech", folder / "text"


def _cost(sample):
    return sample["lens"]["codes"] + sample["lens"]["words"] + 1


def _sequence(sample, rng):
    return sample | {"tokens": np.concatenate([[50], sample["words"], sample["codes"]])}


def test_text_mixes_with_speech_by_cost(speech_and_text):
    speech, text = speech_and_text
    batches = list(shaped(Mix({speech: 3, text: 1}), 1, pack=500, cost=_cost, transforms=[_sequence]))
    sizes = [len(batch["tokens"]) for batch in batches]
    assert max(sizes) <= 500 and np.mean(sizes[:-1]) > 495
    of_text = sum(n for b in batches for name, n in zip(b["id"], b["tokens_lens"].tolist()) if name[0] == "t")
    assert of_text / sum(sizes) == pytest.approx(0.25, abs=0.01)
    assert all({name[0] for name in batch["id"]} == {"s", "t"} for batch in batches[:-1])


def test_the_packed_loss_of_a_causal_model_is_that_of_the_samples_one_by_one(speech_and_text):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=51, initializer_range=0.5, use_cache=False, **sizes))
    batch = next(iter(shaped(Mix(speech_and_text), pack=200, cost=_cost, transforms=[_sequence])))

    def summed_loss(tokens, positions=None, starts=False):
        labels = tokens.masked_fill(torch.as_tensor(starts), -100)[None]
        return model(tokens[None], position_ids=positions, labels=labels, num_items_in_batch=1).loss.item()

    alone = sum(map(summed_loss, batch["tokens"].split(batch["tokens_lens"].tolist())))
    positions = streamload.position_ids(batch["tokens_lens"])
    assert summed_loss(batch["tokens"], positions[None], positions == 0) == pytest.approx(alone, rel=1e-5)
    assert summed_loss(batch["tokens"], None, positions == 0) != pytest.approx(alone, rel=1e-3)


def test_keep_and_cost_see_lengths(fielded):
    options = {"load": ["audio"], "sample_rate": 8000, "keep": lambda s: s["lens"]["codes"] > 60 < s["lens"]["audio"]}
    wanted = [n for n in SECONDS if "audio" in expected(n) and len(expected(n)["codes"]) > 60]
    assert sorted(ids(loader(fielded, **options))) == wanted
    batches = list(shaped(fielded, pack=8000, crop=0.25, cost=lambda s: s["lens"]["audio"], **options))
    assert {len(batch["audio"]) for batch in batches[:-1]} == {8000}


def test_other_limits_cap_a_packs_sums(shards):
    for batch in shaped(shards, pack=10 * RATE, max_items=12, max_duration=6, max_tokens=230):
        assert len(batch["id"]) <= 12 and len(batch["audio"]) <= 6 * RATE and sum(map(len, batch["text"])) <= 230


@pytest.mark.parametrize("options", [{"batch_size": 9}, {"pack": 5 * RATE}, {"max_duration": 4, "pad_to": 0.4}])
def test_worst_batches_and_fillers_keep_the_shape(shards, options):
    running = shaped(shards, 1, transforms=[streamload.SpeedPerturb()], **options)
    worst, batches = running.worst_batches(), list(running)
    assert worst["longest"]["audio_lens"].max() >= max(batch["audio_lens"].max() for batch in batches)
    assert len(worst["most_items"]["id"]) >= max(len(batch["id"]) for batch in batches)
    assert worst["longest"]["audio"].numel() >= 0.99 * max(b["audio"].numel() for b in batches) or "pad_to" in options
    current = running.start_pass(filler=True)
    list(current)
    assert current.filler["filler"] and len(current.filler["id"]) == options.get("batch_size", 2 - ("pack" in options))


def _label(sample, rng):
    speaker = int(sample["meta"]["speaker"][1:])
    return sample | {"label": speaker, "level": 0.5, "small": np.array(speaker, np.int8), "plain": speaker}


def test_numbers_arrive_as_tensors_only_on_request(shards):
    batch = next(iter(loader(shards, 1, transforms=[_label], stack=["label", "level", "small"])))
    assert batch["label"].tolist() == batch["small"].tolist() == batch["plain"] and "speed" not in batch
    assert [batch[key].dtype for key in ("label", "level", "small")] == [torch.int64, torch.float32, torch.int8]
    with pytest.raises(ValueError, match="stack names 'lable'"):
        list(loader(shards, transforms=[_label], stack="lable"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "max_duration, batch_size or pack"),
        ({"batch_size": 2.5}, "whole number"),
        ({"batch_size": 2, "pack": 9}, "max_items"),
        ({"max_duration": 9, "drop_last": True}, "drop_last needs"),
        ({"max_duration": 9, "cost": "codes"}, "needs pack"),
        ({"max_duration": 9, "pad_to": 10}, "cannot hold"),
        ({"pack": 999}, "pack needs cost=.*codes"),
        ({"pack": 999, "cost": "codes", "load": "audio"}, "loaded field"),
        ({"pack": 60, "cost": "codes"}, r"sample \d+ \('u\d+'\) costs \d+, more than pack=60"),
        ({"pack": 60, "cost": lambda sample: None}, r"gave None for .*sample \d+"),
        ({"batch_size": 2, "crop": 1, "load": "voice"}, "none is loaded"),
        ({"batch_size": 2, "crop": 0.01}, "shorter than the arrays' frames"),
        ({"batch_size": 2, "crop": 1, "chunks": streamload.Chunks(1)}, "pass one"),
    ],
)
def test_what_cannot_work_is_named(fielded, options, message):
    with pytest.raises(ValueError, match=message):
        list(shaped(fielded, **options))


def test_plan_knows_the_shapes(shards):
    facts = json.loads(cli("plan", shards, "--pack", 40_000, "--crop", 0.5, "--ranks", 2, "--json").stdout)
    ranks = [list(shaped(shards, pack=40_000, crop=0.5, rank=rank, world_size=2)) for rank in range(2)]
    assert facts["steps"] == list(map(len, ranks)) and facts["padding"] == pytest.approx(0)
    assert facts["fill"] == pytest.approx(np.mean([len(b["audio"]) for batches in ranks for b in batches]) / 40_000)
    assert facts["hours"] * 3600 == pytest.approx(np.minimum(lengths(200), 0.5).sum())
