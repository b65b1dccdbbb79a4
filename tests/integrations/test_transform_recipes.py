"""The recipes of docs/training/augment-and-combine.md, run from the page."""

import re

import numpy as np
import pytest
import torch
from support.sets import RATE, ROOT, ids, imprint, lengths, make_corpus, signal

import streamload

PAGE = (ROOT / "docs/training/augment-and-combine.md").read_text()
SECONDS = {f"utt{number:04d}": seconds for number, seconds in enumerate([*lengths(20, 1, 4), 0.5])}
ALONE = "utt0020"  # the only utterance of its speaker


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    manifest = make_corpus(folder / "data", SECONDS.values())
    before, _, after = manifest.read_text().rpartition('"s0"')
    manifest.write_text(f'{before}"alone"{after}')
    streamload.convert(manifest, folder / "shards/train", jobs=1)
    streamload.index(folder / "shards/train", folder / "shards/grouped", group_by="speaker")
    return folder


@pytest.fixture
def epochs(project, monkeypatch):
    """Gives two epochs of the dataset with that name, having checked that a worker repeats the first."""
    monkeypatch.chdir(project)

    def run(name):
        imports, *recipes = re.findall(r"^```py(?:thon)?\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
        (recipe,) = [code for code in recipes if f"\n{name} = ShardDataset(" in code]
        exec(imports + recipe, names := {})
        loader = streamload.Loader(names[name], 0)
        first, second = list(loader), list(loader)
        again = streamload.Loader(names[name], 1, multiprocessing_context="fork")
        assert list(map(imprint, again)) == list(map(imprint, first))
        return first, second

    return run


def rows(batches, key="audio"):
    return {
        name: row[:length].numpy()
        for batch in batches
        for name, row, length in zip(batch["id"], batch[key], batch[f"{key}_lens"])
    }


def changed(one, other):
    return sum(not np.array_equal(one[name], other[name]) for name in one)


def test_an_audiomentations_chain(epochs):
    pytest.importorskip("audiomentations")
    first, second = map(rows, epochs("augmented"))
    stored = {name: signal(name, seconds) for name, seconds in SECONDS.items()}
    assert 10 < changed(stored, first) < len(stored) and changed(first, second) > 10


def test_a_telephone_channel(epochs):
    first, second = map(rows, epochs("calls"))
    assert first.keys() == SECONDS.keys() and changed(first, second) > 5
    for name, audio in first.items():
        stored, power = signal(name, SECONDS[name]), np.abs(np.fft.rfft(audio)) ** 2
        assert -1 <= len(audio) - len(stored) <= 0.1 * RATE
        assert power[len(power) // 2 :].sum() < 1e-3 * power.sum()  # above 4 kHz
        assert np.corrcoef(audio[: RATE // 4], stored[: RATE // 4])[0, 1] > 0.3  # half of this noise is above 4 kHz


def test_a_fresh_prompt_from_the_same_speaker(epochs):
    first, second = (rows(batches, "prompt") for batches in epochs("prompted"))
    assert first.keys() == SECONDS.keys() - {ALONE} and changed(first, second) > 5
    whose = {signal(name, seconds)[: 3 * RATE].tobytes(): name for name, seconds in SECONDS.items()}
    for name, prompt in first.items():
        other = whose[prompt.tobytes()]
        assert other != name and int(other[3:]) % 5 == int(name[3:]) % 5


def test_two_speakers_mixed(epochs):
    first, second = epochs("mixed")
    assert len(ids(first)) >= 16 and ids(first) != ids(second)
    for batch in first:
        assert batch["sources"].shape == (4, 2, RATE) and len({meta["speaker"] for meta in batch["meta"]}) == 4
        torch.testing.assert_close(batch["mixture"], batch["sources"].sum(1))
        neighbours = torch.cosine_similarity(batch["sources"][:, 1], batch["audio"].roll(1, 0))
        assert batch["sources"][:, 0].equal(batch["audio"]) and (neighbours > 0.999).all()
