"""icefall's and WeNet's batches, and their examples."""

import contextlib
import io
import re
import runpy

import numpy as np
import pytest
import torch
from support.processes import run_ranks
from support.sets import RATE, ROOT, ids, lengths, loader, make_corpus, make_shards, signal

import streamload
from streamload.integrations.icefall import icefall_batch
from streamload.integrations.wenet import WenetBatch

DURATIONS = lengths(17, 0.2, 0.9)  # in pairs, two ranks cannot make equally many batches of 17
NAMES = [f"utt{number:04d}" for number in range(len(DURATIONS))]


class Letters:
    def tokenize(self, line):
        return list(line), [ord(letter) for letter in line]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("recipes"), DURATIONS)


@pytest.fixture(scope="module")
def cuts(tmp_path_factory):
    """Lhotse cuts with stored features, and the shards converted from their manifest."""
    import lhotse

    folder = tmp_path_factory.mktemp("cuts")
    make_corpus(folder, lengths(30, 0.2, 1.0))
    made = []
    for path in sorted(folder.glob("*.wav")):
        cut = lhotse.Recording.from_file(path).to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=f"text of {cut.id}")]
        made.append(cut)
    stored = lhotse.CutSet.from_cuts(made).compute_and_store_features(
        lhotse.Fbank(), folder / "feats", storage_type=lhotse.LilcomChunkyWriter, progress_bar=False
    )
    stored.to_file(folder / "cuts.jsonl.gz")
    for audio in "none", "copy":
        streamload.convert(folder / "cuts.jsonl.gz", folder / audio, audio=audio, jobs=1)
    return {cut.id: cut for cut in stored}, folder


@pytest.mark.parametrize("kind", ["stored", "computed", "audio"])
def test_icefall_batches_equal_lhotses(cuts, kind):
    import lhotse
    from lhotse.dataset import AudioSamples, K2SpeechRecognitionDataset, OnTheFlyFeatures, PrecomputedFeatures

    by_id, folder = cuts
    shards = folder / ("none" if kind == "stored" else "copy")
    # Extracting a whole batch at once, Lhotse would let the padding into each shorter cut's last frames.
    computed = OnTheFlyFeatures(lhotse.Fbank(), use_batch_extract=False)
    options, strategy, tolerance = {
        "stored": ({}, PrecomputedFeatures(), 0),
        "computed": ({"load": "audio", "features": streamload.Fbank()}, computed, 1e-3),
        "audio": ({"load": "audio"}, AudioSamples(), 0),
    }[kind]
    reference = K2SpeechRecognitionDataset(return_cuts=True, input_strategy=strategy)
    batches = list(loader(shards, 1, max_duration=5, batch_transforms=[icefall_batch], **options))
    assert sorted(ids(batches)) == sorted(by_id)
    for batch in batches:
        theirs = reference[lhotse.CutSet.from_cuts(by_id[name] for name in batch["id"])]
        ours, wanted = batch["supervisions"], theirs["supervisions"]
        # Lhotse also orders cuts of equal frame counts by their samples.
        order = [batch["id"].index(cut.id) for cut in wanted["cut"]]
        torch.testing.assert_close(batch["inputs"][order], theirs["inputs"], rtol=0, atol=tolerance)
        assert ours.keys() == wanted.keys()
        assert [ours["text"][at] for at in order] == wanted["text"]
        assert [cut.id for cut in ours["cut"]] == batch["id"]
        for name in wanted.keys() - {"text", "cut"}:
            torch.testing.assert_close(ours[name], wanted[name])


def test_a_users_fields_follow_the_sorting(corpus):
    def shorten(sample, rng):
        number = int(sample["id"][3:])
        return sample | {"audio": sample["audio"][: 1000 + number], "number": np.array([number])}

    for batch in loader(corpus, transforms=[shorten], batch_transforms=[icefall_batch]):
        numbers = sorted((int(name[3:]) for name in batch["id"]), reverse=True)
        assert batch["number"][:, 0].tolist() == [int(name[3:]) for name in batch["id"]] == numbers
        assert batch["supervisions"]["num_samples"].tolist() == [1000 + number for number in numbers]
        assert [meta["speaker"] for meta in batch["meta"]] == [f"s{number % 5}" for number in numbers]
        for name, row in zip(batch["id"], batch["inputs"]):
            assert np.array_equal(row[:1000], signal(name, 1)[:1000])


def test_wenet_batches_hold_wenets_keys_types_and_padding(corpus):
    def label(sample, rng):
        return sample | {"utt0000": {"text": ""}, "utt0001": {"meta": {"language": "de"}}}.get(sample["id"], {})

    fbank = streamload.Fbank.kaldi()
    adapter = WenetBatch(Letters(), language="zh")
    batches = list(loader(corpus, 1, features=fbank, transforms=[label], batch_transforms=[adapter]))
    assert sorted(key for batch in batches for key in batch["keys"]) == NAMES
    for batch in batches:
        types = [batch[name].dtype for name in ("feats", "feats_lengths", "target", "target_lengths")]
        assert types == [torch.float32, torch.int32, torch.int64, torch.int32]
        assert batch["feats_lengths"].tolist() == sorted(batch["feats_lengths"].tolist(), reverse=True)
        assert batch["langs"] == ["de" if key == "utt0001" else "zh" for key in batch["keys"]]
        assert batch["tasks"] == ["transcribe"] * len(batch["keys"])
        for at, key in enumerate(batch["keys"]):
            number = NAMES.index(key)
            feats = fbank(signal(key, DURATIONS[number]), RATE)
            target = [ord(letter) for letter in " ".join(["word"] * (1 + number % 7))] if number else []
            assert (batch["feats_lengths"][at], batch["target_lengths"][at]) == (len(feats), len(target))
            np.testing.assert_allclose(batch["feats"][at, : len(feats)], feats, atol=1e-4)
            assert not batch["feats"][at, len(feats) :].any()
            assert batch["target"][at].tolist() == target + [-1] * (batch["target"].shape[1] - len(target))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [icefall_batch]}, "not in `transforms`"),
        ({"batch_transforms": [icefall_batch, icefall_batch]}, "list it once"),
        ({"batch_transforms": [WenetBatch(Letters())]}, r"Fbank.kaldi\(\)"),
        ({"batch_transforms": [icefall_batch], "max_duration": None, "pack": 160000}, "in place of pack"),
    ],
)
def test_a_misplaced_adapter_says_where_it_belongs(corpus, options, message):
    with pytest.raises(TypeError, match=message):
        next(iter(loader(corpus, **options)))


def on_two_ranks(rank, corpus):
    results = {}
    for name, adapter in ("icefall", icefall_batch), ("wenet", WenetBatch(Letters())):
        options = {"max_items": 2, "features": streamload.Fbank(), "batch_transforms": [adapter]}
        batches = list(streamload.lockstep(loader(corpus, 1, **options)))
        main = runpy.run_path(str(ROOT / "examples" / f"{name}_batches.py"))["main"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            model = main([str(corpus), "--max-duration", "1.1", "--epochs", "3"])
        results[name] = batches, printed.getvalue(), torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return results


@pytest.fixture(scope="module")
def ranks(corpus):
    return run_ranks(on_two_ranks, 2, corpus, timeout=120)


@pytest.mark.parametrize(("name", "key"), [("icefall", "supervisions"), ("wenet", "feats")])
def test_two_ranks_step_together_on_adapted_batches(ranks, name, key):
    first, second = (rank[name][0] for rank in ranks)
    assert len(first) == len(second) and any(batch["filler"] for batch in first + second)
    assert sorted(ids(first + second)) == NAMES
    for step in zip(first, second):
        frames = sum(int(batch["features_lens"].sum()) for batch in step if not batch["filler"])
        for batch in step:
            assert key in batch
            assert (batch["totals"]["items"], batch["totals"]["features_lens"]) == (len(ids(step)), frames)


@pytest.mark.parametrize("name", ["icefall", "wenet"])
def test_the_example_learns_on_two_ranks(ranks, name):
    (_, printed, weights), (_, _, other_weights) = (rank[name] for rank in ranks)
    counts, losses = zip(*re.findall(r"(\d+) \w+, loss ([\d.]+)", printed))
    assert counts == (str(len(NAMES)),) * 3
    assert 0 < float(losses[-1]) < float(losses[0])
    assert weights == other_weights
