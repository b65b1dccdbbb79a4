"""What Hugging Face's `datasets` writes, and its objects, as sources of `convert`."""

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from benchmarks.range_server import web_server
from support.columnar import audio_table, write_stream
from support.formats import RATE, encoded, holds, noise, pack, put, read

import streamload
from streamload.errors import DataError

CLIPS = [encoded(noise(n), "FLAC") for n in range(4)]


@pytest.fixture
def dataset():
    language = datasets.ClassLabel(names=["en", "de"])
    features = {
        "speech": datasets.Audio(),
        "clean": datasets.Audio(),
        "sentence": datasets.Value("string"),
        "lang": language,
        "heard": datasets.List(language),
    }
    columns = {
        "speech": [{"bytes": clip, "path": f"call_{n}.flac"} for n, clip in enumerate(CLIPS)],
        "clean": [{"bytes": CLIPS[3], "path": None}, None, None, {"bytes": CLIPS[0], "path": "c.flac"}],
        "sentence": list("abcd"),
        "lang": [1, 0, -1, 1],
        "heard": [[0, 1], [], [1], None],
    }
    return datasets.Dataset(pa.table(columns)).cast(datasets.Features(features))


def converted(source, out, **options):
    summary = streamload.convert(source, out, jobs=1, shuffle=False, **options)
    shards = streamload.ShardSet(out)
    return summary, [shards[sample["id"]] for sample in shards]


@pytest.mark.parametrize("way", ["parquet", "saved", "one split", "served", "mapped", "torch", "streaming"])
def test_audio_paths_and_class_names_are_kept(tmp_path, dataset, way):
    dataset.to_parquet(tmp_path / "train.parquet", batch_size=3)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    write_stream(dataset.data.table, tmp_path / "saved/train/cache-0123.arrow")  # as `map` leaves it
    with web_server(tmp_path) as server:
        source = {
            "parquet": tmp_path / "train.parquet",
            "saved": tmp_path / "saved/train",
            "one split": tmp_path / "saved",
            "served": f"{server.url}/saved/train",
            "mapped": dataset,
            "torch": dataset.with_format("torch"),
            "streaming": dataset.to_iterable_dataset(),
        }[way]
        summary, samples = converted(source, tmp_path / "out", audio_column="speech", fields=["clean"])
    assert summary.left_out == () and summary.fields == {"clean": 2}
    assert [sample["text"] for sample in samples] == list("abcd")
    assert [sample["meta"] for sample in samples] == [
        {"lang": "de", "heard": ["en", "de"], "speech.path": "call_0.flac"},
        {"lang": "en", "heard": [], "speech.path": "call_1.flac"},
        {"lang": None, "heard": ["de"], "speech.path": "call_2.flac"},
        {"lang": "de", "heard": None, "speech.path": "call_3.flac", "clean.path": "c.flac"},
    ]
    assert all(np.array_equal(sample["audio"], noise(n)[:, 0]) for n, sample in enumerate(samples))
    assert np.array_equal(samples[3]["clean"], noise(0)[:, 0])


def test_splits_are_not_merged(tmp_path, dataset):
    both = datasets.DatasetDict(clean=dataset, other=dataset)
    both.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "saved", both):
        with pytest.raises(DataError, match=r"several splits \(clean, other\)"):
            streamload.convert(source, tmp_path / "out")
    (tmp_path / "saved/dataset_dict.json").unlink()
    for format in (None, "arrow"):
        with pytest.raises(DataError, match=r"several splits \(clean, other\)"):
            read(tmp_path / "saved", format=format)


def test_decoded_audio_and_paths_in_objects_and_dicts(tmp_path):
    cells = [
        {"array": noise(0)[:, 0], "sampling_rate": RATE, "path": "a.mp3"},
        {"bytes": CLIPS[1], "path": None},
        {"bytes": None, "path": str(put(tmp_path / "c.wav", noise(2)))},
    ]
    stream = datasets.IterableDataset.from_generator(lambda: ({"audio": c, "transcription": "x"} for c in cells))
    for name, source in {"stream": stream, "dicts": [{"audio": cell, "text": "x"} for cell in cells]}.items():
        summary, samples = converted(source, tmp_path / name)
        assert summary.left_out == ()
        assert [(sample["id"], sample["text"]) for sample in samples] == [("0", "x"), ("1", "x"), ("2", "x")]
        assert [sample["meta"] for sample in samples] == [{"audio.path": "a.mp3"}, {}, {}]
        for n, sample in enumerate(samples):
            assert np.allclose(sample["audio"], noise(n)[:, 0], atol=1e-4)


def test_a_dataset_of_plain_dicts_is_read_as_any_iterable(tmp_path):
    rows = [{"audio": str(put(tmp_path / "a.wav", noise(0))), "text": "a", "speaker": "ann", "duration": 0.1}]
    converted(rows, tmp_path / "out")
    assert converted(datasets.Dataset.from_list(rows), tmp_path / "out")[0].reused == 1


def test_what_an_object_would_lose_is_reported(tmp_path, dataset):
    dataset = dataset.cast_column("speech", datasets.Audio(sampling_rate=8000))
    with pytest.warns(UserWarning, match="sample_rate=8000"), pytest.warns(UserWarning, match="under clean"):
        summary, _ = converted(dataset, tmp_path / "out", audio_column="speech")
    assert summary.left_out == ("clean",)
    with pytest.raises(DataError, match="no field for the audio among speech, clean"):
        converted(dataset, tmp_path / "other")


@pytest.mark.parametrize("suffix", [".tar", ".parquet.gzip", ".pq", ".arrow", ""])
def test_parquet_is_told_by_its_content(tmp_path, suffix):
    names = [f"parquet_{n}{suffix}" for n in range(2)]
    for n, name in enumerate(names):
        pq.write_table(pa.table({"utt": [f"u{n}"], "audio_data": [CLIPS[n]]}), tmp_path / name)
    sources = [tmp_path, tmp_path / f"parquet_*{suffix}", tmp_path / f"parquet_{{0..1}}{suffix}"]
    if suffix == ".tar":  # as in CosyVoice
        sources += [put(tmp_path / "data.list", "\n".join(names)), "::".join(str(tmp_path / name) for name in names)]
    for source in sources:
        records = read(source)
        assert [record.id for record in records] == ["u0", "u1"] and holds(records[1], noise(1))
    assert len(read(tmp_path / names[0])) == 1


def test_a_tar_that_starts_like_parquet(tmp_path):
    assert [record.id for record in read(pack(tmp_path / "a.tar", {"PAR1_7.flac": CLIPS[0]}))] == ["PAR1_7"]


def test_a_backup_beside_parquet_is_reported_and_not_read(tmp_path):
    for name in ("a.parquet", "a.parquet.bak"):
        pq.write_table(audio_table(CLIPS), tmp_path / name)
    summary, _ = converted(tmp_path, tmp_path.with_name("without-backup"))
    assert (summary.samples, summary.left_out) == (4, (".bak files (1)",))


def test_compressed_arrow_converts_and_unfinished_arrow_does_not(tmp_path):
    path = write_stream(audio_table(CLIPS), tmp_path / "a.arrow", rows=2, compression="zstd")
    _, samples = converted(path, tmp_path / "out")
    assert [sample["id"] for sample in samples] == [f"a/{n}" for n in range(4)]
    assert np.array_equal(samples[3]["audio"], noise(3)[:, 0])
    with pytest.raises(DataError, match=r"a\.arrow is not a whole Arrow file"):
        read(put(path, path.read_bytes()[:-8]))
