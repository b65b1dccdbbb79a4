import datetime

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from support.formats import encoded, holds, noise, put, read

from streamload.errors import DataError


def write(path, rows, **options):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
    return path


def test_parquet_written_by_datasets(tmp_path):
    clips = [{"bytes": encoded(noise(n), "FLAC"), "path": "same.flac"} for n in range(5)]
    table = {"speech": clips, "sentence": list("abcde"), "start": [7.0] * 5, "score": [float("nan")] * 5}
    dataset = datasets.Dataset.from_dict(table).cast_column("speech", datasets.Audio(decode=False))
    (tmp_path / "data").mkdir()
    dataset.to_parquet(tmp_path / "data/train-00000-of-00001.parquet", batch_size=2)
    records = read(tmp_path)
    assert [(r.id, r.text) for r in records] == [(f"data/train-00000-of-00001/{n}", "abcde"[n]) for n in range(5)]
    assert all(holds(record, noise(n)) for n, record in enumerate(records))
    assert records[0].meta == {"start": 7.0, "score": None, "speech.path": "same.flac"}
    dataset.to_parquet(tmp_path / "data/test-00000-of-00001.parquet")
    with pytest.raises(DataError, match="several splits"):
        read(tmp_path)
    assert len(read(tmp_path / "data/test-*.parquet")) == 5


@pytest.mark.parametrize("statistics", [True, False])
def test_rows_without_bytes_name_a_file(tmp_path, statistics):
    put(tmp_path / "b.wav", noise(1))
    clips = [{"bytes": encoded(noise(0)), "path": None}, {"bytes": None, "path": "b.wav"}, None]
    rows = [{"id": n, "audio": clip, "day": datetime.date(2020, 1, 2)} for n, clip in enumerate(clips)]
    inside, outside, absent = read(write(tmp_path / "a.parquet", rows, write_statistics=statistics))
    assert holds(inside, noise(0)) and holds(outside, noise(1))
    assert (inside.id, inside.meta) == ("0", {"day": "2020-01-02"})
    assert absent.where.endswith("row 2") and "audio path" in absent.problem


def test_unusable_parquet(tmp_path):
    path = write(tmp_path / "a.parquet", [{"audio": {"array": [0.0], "sampling_rate": 8000}}])
    with pytest.raises(DataError, match="decoded arrays"):
        read(path)
    with pytest.raises(DataError, match="not a whole parquet file"):
        read(put(path, path.read_bytes()[:-20]))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_audiofolder_with_metadata_written_by_datasets(tmp_path, suffix):
    folder = tmp_path / "corpus/train"
    rows = [{"file_name": f"clips/{n}.wav", "transcription": f'a, "{n}"\nb', "start": "9"} for n in range(2)]
    for n, row in enumerate(rows):
        put(folder / row["file_name"], noise(n))
    save = {"csv": "to_csv", "jsonl": "to_json", "parquet": "to_parquet"}[suffix]
    getattr(datasets.Dataset.from_list(rows), save)(folder / f"metadata.{suffix}")
    records = read(folder)
    assert [(record.id, record.text) for record in records] == [
        (row["file_name"], row["transcription"]) for row in rows
    ]
    assert all(holds(record, noise(n)) for n, record in enumerate(records))
    with pytest.raises(DataError, match=f"metadata.{suffix} describes a part"):
        read(folder.parent)
