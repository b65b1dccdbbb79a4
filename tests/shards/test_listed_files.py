"""Reading sets of format 3, whose payloads lie in loose files, long recordings or Snappy blocks."""

import numpy as np
import pytest
import soundfile
from support.in_place import loose_rows, snappy_rows, write_set
from support.sets import RATE, ids, lengths, loader, make_corpus, signal

import streamload
from streamload.shards.format.file_table import Place

SECONDS = dict(zip((f"utt{n:04d}" for n in range(60)), lengths(60, 0.2, 1.5)))


def segment_rows(files, recording, url=None):
    """Writes the files as one recording, with a pause after each."""
    parts = [soundfile.read(file, dtype="float32")[0] for file in files]
    soundfile.write(recording, np.concatenate([np.append(part, np.zeros(800)) for part in parts]), RATE, "PCM_16")
    starts, data = np.cumsum([0] + [len(part) + 800 for part in parts]).tolist(), recording.read_bytes()
    place = Place(url or str(recording), file_size=len(data))
    return [(file.stem, data, place, start, len(part)) for file, start, part in zip(files, starts, parts)]


def make_set(folder, kind, url=None):
    """The set, and the file that holds the sample utt0007."""
    corpus = make_corpus(folder / "corpus", SECONDS.values(), suffix="flac").parent
    files = sorted(corpus.glob("*.flac"))
    if kind == "loose":
        return write_set(folder / "set", loose_rows(files, url)), files[7]
    file = corpus / ("all.parquet" if kind == "snappy" else "all.flac")
    rows = (snappy_rows if kind == "snappy" else segment_rows)(files, file, url and f"{url}/{file.name}")
    for unused in files:
        unused.unlink()
    return write_set(folder / "set", rows), file


def assert_exact(source, names=SECONDS, workers=0, **options):
    batches = list(loader(source, workers, **options))
    assert sorted(ids(batches)) == sorted(names)
    for batch in batches:
        for name, audio, length in zip(batch["id"], batch["audio"], batch["audio_lens"]):
            assert np.array_equal(audio[:length], signal(name, SECONDS[name]))


@pytest.fixture(params=["loose", "segments", "snappy"])
def kind(request):
    return request.param


def test_every_tool_works_on_listed_files(tmp_path, kind):
    shards, _ = make_set(tmp_path, kind)
    assert_exact(shards, workers=2)
    assert streamload.verify(shards, decode=True, jobs=1) == []
    assert np.array_equal(streamload.ShardSet(shards)["utt0007"]["audio"], signal("utt0007", SECONDS["utt0007"]))
    streamload.relabel(shards, tmp_path / "odd", lambda s: s if s["meta"]["number"] % 2 else None)
    streamload.relabel(shards, tmp_path / "even", lambda s: None if s["meta"]["number"] % 2 else s)
    assert_exact(tmp_path / "odd", list(SECONDS)[1::2])
    streamload.convert(tmp_path / "even", tmp_path / "tars", jobs=1)
    streamload.merge([tmp_path / "odd", tmp_path / "tars"], tmp_path / "merged")
    peaks = lambda batch: {"peak": [streamload.Array(np.array([row.max()])) for row in batch["audio"].numpy()]}  # noqa: E731
    streamload.add_fields(tmp_path / "merged", tmp_path / "added", peaks)
    assert_exact(tmp_path / "added")
    assert streamload.verify(tmp_path / "added", jobs=1) == []
    assert streamload.ShardSet(tmp_path / "added")["utt0007"]["peak"] == signal("utt0007", SECONDS["utt0007"]).max()
