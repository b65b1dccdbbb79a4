import itertools
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from benchmarks.range_server import web_server
from support.fields import RATES, SECONDS, assert_is_the_corpus, assert_same, expected, unpadded
from support.processes import cli, run_ranks
from support.sets import RATE, ids, imprint, loader, signal

import streamload
from streamload import Array, Audio, DataError

STEP_RATES = RATES | {"codes": 75, "f0": 100}


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 2)])
def test_every_field_arrives_once_exactly_and_within_the_budget(fielded, ranks, workers):
    batches = [b for r in range(ranks) for b in loader(fielded, workers, max_duration=4, rank=r, world_size=ranks)]
    assert_is_the_corpus(batches)
    for batch in batches:
        assert batch["meta"][0] == {"lang": "en"} and batch["text"][0] == f"text of {batch['id'][0]}"
        for name in STEP_RATES.keys() - {"prompt"}:
            assert batch[name].shape[:2].numel() <= 4 * STEP_RATES[name]
            assert batch[name].shape[1] == batch[f"{name}_lens"].max()


def test_load_chooses_fields_and_padding_pads_them(fielded):
    batches = list(loader(fielded, 1, load=["codes", "prompt", "f0"], padding={"codes": -1, "f0": np.nan}))
    assert_is_the_corpus(batches, {"codes", "prompt", "f0"})
    for batch in batches:
        for name, is_padding in (("codes", lambda x: x == -1), ("f0", torch.isnan), ("prompt", lambda x: x == 0)):
            assert all(is_padding(row[n:]).all() for row, n in zip(batch[name], batch[f"{name}_lens"]))
    assert_is_the_corpus(loader(fielded, load="audio"), {"audio"})
    assert_is_the_corpus(loader(fielded, load=[]), set())


def test_a_batch_in_which_no_sample_has_a_field_crosses_to_the_loop(fielded):
    for batch in loader(fielded, 1, keep=lambda sample: int(sample["id"][1:]) % 15 == 0):
        assert batch["prompt"].shape == batch["audio"].shape == (len(batch["id"]), 0)
        assert not batch["prompt_lens"].any() and batch["codes_lens"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load": ["clen"]}, "no field 'clen' to load, only audio, clean, codes"),
        ({"padding": {"code": 1}}, "padding names 'code'"),
        ({"padding": {"codes": 0.5}}, "int64 can hold"),
        ({"sample_rate": {"codes": 8000}}, "not a loaded audio field"),
        ({"channel": "both"}, "'all', 'mix' or a channel number"),
        ({"load": ["codes"], "transforms": [streamload.Gain()]}, "add 'audio' to load"),
        ({"transforms": [streamload.SpeedPerturb()]}, r"SpeedPerturb .* codes, f0; leave them out with load=\['audio'"),
    ],
)
def test_what_cannot_work_is_refused_at_once(fielded, options, message):
    with pytest.raises(ValueError, match=message):
        loader(fielded, **options)


def test_sample_rate_resamples_all_audio_or_the_named_fields(fielded):
    for option, rates in ((12000, dict.fromkeys(RATES, 12000)), ({"other": 6000}, RATES | {"other": 6000})):
        for name, fields in unpadded(loader(fielded, load=list(RATES), sample_rate=option)).items():
            for field, values in fields.items():
                assert abs(len(values) - len(expected(name)[field]) * rates[field] / RATES[field]) <= 0.5


def test_computed_features_replace_the_audio_unless_it_is_listed(fielded):
    fbank = streamload.Fbank()
    assert "audio" not in next(iter(loader(fielded, features=fbank)))
    for name, fields in unpadded(loader(fielded, 1, features=fbank, load=["audio", "codes"])).items():
        wanted = {field: values for field, values in expected(name).items() if field in ("audio", "codes")}
        assert_same(fields, wanted | ({"features": fbank(wanted["audio"], RATE)} if "audio" in wanted else {}))


def test_a_resume_is_exact_and_refuses_other_fields(fielded):
    options = {"max_duration": 3, "load": ["codes", "other"]}
    running = loader(fielded, 2, **options)
    batches = iter(running)
    first, state, rest = list(itertools.islice(batches, 5)), running.state_dict(), list(batches)
    running.load_state_dict(state)
    assert running.num_batches() == 5 + len(rest) and list(map(imprint, running)) == list(map(imprint, rest))
    for rank in range(2):
        (other := loader(fielded, rank=rank, world_size=2, **options)).load_state_dict(state)
        first += other
    assert_is_the_corpus(first, options["load"])
    for load in ("audio", ["codes"], None):
        with pytest.raises(DataError, match="load was"):
            loader(fielded, load=load).load_state_dict(state)


def test_worst_batches_and_plan_count_fields(fielded):
    worst = loader(fielded, max_duration=3, load=["codes"]).worst_batches()
    assert worst["longest"]["codes"].shape == (3, round(max(SECONDS.values()) * 75), 8)
    facts = json.loads(cli("plan", fielded, "--max-duration", 3, "--json").stdout)
    assert facts["steps"] == [len(list(loader(fielded, max_duration=3)))]


def _tokens(count=120, rate=None):
    for n in range(count):
        tokens = {"tokens": Array(np.arange(5 + n * 7 % 90, dtype=np.int32), rate=rate)} if n % 4 or rate else {}
        yield {"id": f"t{n}", "text": "word " * (n % 9), **tokens}


@pytest.mark.parametrize("rate", [None, 50])
def test_a_set_without_audio_has_an_epoch_a_balance_and_a_resume(tmp_path, rate):
    summary = streamload.convert(_tokens(400, rate), tmp_path, shard_size=0.2)
    assert summary.shards > 3 and (summary.hours > 0) == bool(rate)
    ranks = [loader(tmp_path, 2, max_duration=5, rank=rank, world_size=2) for rank in range(2)]
    assert ranks[0].dataset.hours == pytest.approx(summary.hours)
    batches = [list(rank) for rank in ranks]
    assert sorted(ids(batches[0] + batches[1])) == sorted(f"t{n}" for n in range(400))
    tokens = [sum(int(batch["tokens_lens"].sum()) for batch in rank) for rank in batches]
    assert max(tokens) < 1.1 * min(tokens) and abs(len(batches[0]) - len(batches[1])) <= 3
    assert all("audio" not in batch and batch["tokens"].numel() <= 5 * (rate or 100) for batch in batches[0])

    delivered = [batch for rank in ranks for batch in itertools.islice(rank, 4)]
    (rest := loader(tmp_path, max_duration=5)).load_state_dict(ranks[0].state_dict())
    assert sorted(ids([*delivered, *rest])) == sorted(ids(batches[0] + batches[1]))
    assert streamload.verify(tmp_path, decode=True) == [] and "int32 (T)" in cli("inspect", tmp_path).stdout


def test_text_alone_and_long_untimed_arrays_load(tmp_path):
    streamload.convert([{"text": "a"}, {"text": ""}, {"tokens": Array(np.arange(9999))}], tmp_path)
    assert sorted(ids(loader(tmp_path, max_duration=1))) == ["0", "1", "2"]
    assert loader(tmp_path).worst_batches()["longest"]["tokens"].shape == (1, 9999)


def test_a_mix_takes_sets_with_different_fields_but_not_unlike_ones(fielded, shards, tmp_path):
    streamload.convert(_tokens(), tmp_path / "text")
    found = unpadded(loader(streamload.Mix([shards, tmp_path / "text", fielded]), load=["audio", "tokens", "codes"]))
    assert [sorted(found[name]) for name in ("utt0001", "t1", "u001")] == [["audio"], ["tokens"], ["audio", "codes"]]
    streamload.convert([{"codes": Array(np.zeros((9, 4), int), rate=75)}], tmp_path / "narrow")
    with pytest.raises(DataError, match=r"narrow: the field 'codes' is int64 \(T, 4\) at 75 Hz here, but .*\(T, 8\)"):
        loader(streamload.Mix([fielded, tmp_path / "narrow"]))


def _totals(rank, folder):
    steps = streamload.lockstep(loader(folder, 1, max_duration=3, load=["codes", "voice"]))
    return [(b["totals"]["codes_lens"], 0 if b["filler"] else int(b["codes_lens"].sum())) for b in steps]


def test_lockstep_sums_the_lengths_of_fields(fielded):
    first, second = run_ranks(_totals, 2, fielded)
    assert all(a[0] == b[0] == a[1] + b[1] for a, b in zip(first, second, strict=True))
    assert sum(total for total, _ in first) == sum(len(expected(name)["codes"]) for name in SECONDS)


def test_all_channels(tmp_path):
    def sound(n, channels):
        return np.stack([signal(f"{n} {channel}", 0.2 + n / 50) for channel in range(channels)])

    counts = [1 + n % 3 for n in range(12)]
    corpus = (
        {"audio": Audio(sound(n, 4), rate=RATE), "odd": Audio(sound(n, c).T, rate=RATE)} for n, c in enumerate(counts)
    )
    streamload.convert(corpus, tmp_path)
    with pytest.raises(DataError, match="channel='all'"):
        loader(tmp_path)
    for batch in loader(tmp_path, 1, max_duration=2, channel="all", padding={"odd": 9}):
        assert "audio_channels" not in batch and batch["odd"].shape[1] == 3
        for row, n in enumerate(map(int, batch["id"])):
            length, audio, odd = batch["audio_lens"][row], batch["audio"][row], batch["odd"][row]
            assert np.array_equal(audio[:, :length], sound(n, 4)) and not audio[:, length:].any()
            assert batch["odd_channels"][row] == counts[n] and np.array_equal(
                odd[: counts[n], :length], sound(n, counts[n])
            )
            assert (odd[counts[n] :] == 9).all() and (odd[:, length:] == 9).all()
    fbank = streamload.Fbank()
    (batch,) = loader(tmp_path, channel={"audio": "all", "odd": "mix"}, features=fbank, sample_rate=RATE)
    assert batch["odd"].ndim == 2
    for n, features, length in zip(map(int, batch["id"]), batch["features"], batch["features_lens"]):
        assert np.array_equal(features[:, :length], [fbank(channel, RATE) for channel in sound(n, 4)])
    (halved,), (third,) = (loader(tmp_path, load="audio", channel=c, sample_rate=8000) for c in ("all", 2))
    assert torch.allclose(halved["audio"][:, 2], third["audio"], atol=1e-5)
    (plain,) = loader(tmp_path, load="audio", channel="all")
    with pytest.warns(UserWarning, match="further fields"):
        (streamed,) = loader(tmp_path / "shard-000000.tar", channel="all")
    assert torch.equal(streamed["audio"][np.argsort(streamed["id"])], plain["audio"][np.argsort(plain["id"])])


def test_chunks_cut_aligned_audio_alike_and_leave_the_rest_whole(fielded):
    load = ["audio", "clean", "other", "prompt", "voice"]
    found = unpadded(loader(fielded, chunks=streamload.Chunks(0.25), load=load))
    assert len(found) > 100
    for chunk, fields in found.items():
        name, start = chunk.split("@")
        wanted = {field: values for field, values in expected(name).items() if field in load}
        for field in wanted.keys() & {"audio", "clean", "other"}:
            # A chunk may start between two of a field's samples. Its id tells the time to within an eighth of one.
            exact = float(start) * RATES[field]
            nearest = [wanted[field][round(exact + error) :][: RATES[field] // 4] for error in (-1 / 8, 1 / 8)]
            wanted[field] = nearest[np.array_equal(nearest[1], fields[field])]
        assert_same(fields, wanted)


def _flip_a_bit_of(tar, suffix):
    with tarfile.open(tar) as archive:
        member = next(member for member in archive if member.name.endswith(suffix))
    data = bytearray(tar.read_bytes())
    data[member.offset_data + member.size - 1] ^= 1
    tar.write_bytes(data)
    return member.name.split(".")[0]


@pytest.mark.parametrize("suffix", ["clean.flac", "codes.npy", "voice.npy"])
def test_each_field_has_its_own_crc(fielded, tmp_path, suffix):
    copy, field = shutil.copytree(fielded, tmp_path / "copy"), suffix.split(".")[0]
    victim = _flip_a_bit_of(copy / "shard-000001.tar", suffix)
    message = rf"shard-000001\.tar, sample \d+ \('{victim}'\): the CRC of its {field} is wrong"
    with pytest.raises(DataError, match=message):
        list(loader(copy))
    (fault,) = streamload.verify(copy, jobs=1)
    assert f"'{victim}'" in fault and f"its {field}" in fault
    assert_same(unpadded(loader(copy, 1, on_error="skip")), {n: expected(n) for n in SECONDS if n != victim})
    assert_is_the_corpus(loader(copy, load=["other", "f0"]), {"other", "f0"})


def test_a_field_that_is_not_loaded_costs_no_remote_reads(fielded):
    fields = json.loads(cli("inspect", fielded, "--json").stdout)["fields"]
    small = sum(path.stat().st_size for path in fielded.iterdir() if path.suffix != ".tar")
    for load in (["codes"], ["clean"], ["audio", "other"]):
        with web_server(fielded) as server:
            assert_is_the_corpus(loader(server.url, load=load), load)
        needed = sum(fields[name]["bytes"] for name in load)
        assert needed < server.sent <= 1.02 * needed + small
    with web_server(fielded) as server:
        assert_is_the_corpus(loader(server.url))
    assert len(server.requests) < len(SECONDS) * 2  # all fields of neighbouring samples share requests


def test_the_audio_of_a_set_with_features_costs_no_reads_either(tmp_path):
    streamload.convert(({"audio": Audio(signal(n, 1), rate=RATE)} for n in "abcdefgh"), tmp_path, features="fbank")
    with web_server(tmp_path) as server:
        assert len(ids(loader(server.url))) == 8
    assert server.sent < 1.1 * json.loads((tmp_path / "manifest.json").read_text())["shards"][0]["features_bytes"]
