"""Parquet and Arrow that are indexed where they lie load as their converted sets do."""

import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from benchmarks.range_server import web_server
from support.columnar import KINDS, audio_table, write_as, write_stream
from support.formats import encoded, noise
from support.sets import loader

import streamload
from streamload.errors import DataError

OPTIONS = {"jobs": 1, "fields": ["clean", "codes,rate=50"], "on_error": "skip"}


def npy(values):
    np.save(file := pa.BufferOutputStream(), values)
    return file.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def table():
    """Rows with nulls and equal values, in three columns of files."""
    seconds = [0.2, 3, 1, 1, 2.5, 0.02, 1, 2] * 2
    clips = [encoded(noise(n, length), ("FLAC", "WAV")[n % 2]) for n, length in enumerate(seconds)]
    clips[3] = clips[11] = clips[2]
    clean = [encoded(noise(99 + n, length)) if n % 3 else None for n, length in enumerate(seconds)]
    codes = [npy(np.arange(round(50 * length), dtype=np.int16) + n) for n, length in enumerate(seconds)]
    clips[9] = None
    return audio_table(clips, clean=audio_table(clean)["audio"], codes=codes, text=list("abcdefghijklmnop"))


def loaded(shards, **options):
    samples = {}
    for batch in loader(shards, max_duration=20, **options):
        for row, id in enumerate(batch["id"]):
            names = [name for name in ("audio", "clean", "codes") if name in batch]
            values = {name: batch[name][row][: batch[f"{name}_lens"][row]].numpy().tobytes() for name in names}
            samples[id] = batch["text"][row], batch["meta"][row], {name: v for name, v in values.items() if v}
    return samples


@pytest.fixture(scope="module")
def wanted(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wanted")
    streamload.convert(write_as("plain", table, folder / "a.parquet"), folder / "out", **OPTIONS)
    samples = loaded(folder / "out")
    assert len(samples) == 16
    return samples


@pytest.mark.parametrize("kind", KINDS)
def test_an_index_loads_what_convert_stores(tmp_path, table, wanted, kind):
    path = write_as(kind, table, tmp_path / "a", rows=7)
    streamload.convert(path, tmp_path / "converted", **OPTIONS)
    streamload.index(path, tmp_path / "local", **OPTIONS)
    assert loaded(tmp_path / "converted") == loaded(tmp_path / "local") == wanted
    with web_server(tmp_path) as server:
        streamload.index(f"{server.url}/a", tmp_path / "remote", **OPTIONS)
        assert loaded(tmp_path / "remote") == wanted


def test_compressed_arrow_and_objects_convert_alike_and_are_shuffled(tmp_path, table, wanted):
    path = write_stream(table, tmp_path / "a.arrow", compression="lz4")
    for name, source in {"compressed": path, "object": datasets.Dataset(table)}.items():
        streamload.convert(source, tmp_path / name, **OPTIONS)
        assert sorted(loaded(tmp_path / name).values(), key=str) == sorted(wanted.values(), key=str)
        assert (texts := [sample["text"] for sample in streamload.ShardSet(tmp_path / name)]) != sorted(texts)


def test_a_saved_dataset(tmp_path, table, wanted):
    datasets.Dataset(table).cast_column("audio", datasets.Audio()).save_to_disk(tmp_path / "saved", num_shards=2)
    streamload.index(tmp_path / "saved", tmp_path / "out", **OPTIONS)
    assert sorted(loaded(tmp_path / "out").values(), key=str) == sorted(wanted.values(), key=str)


@pytest.mark.parametrize("kind", ["dictionary", "chunked", "plain", "stream"])
def test_a_remote_file_is_read_about_once_and_in_large_requests(tmp_path, kind):
    """The clips are about as long as a Snappy block, so most blocks hold parts of two."""
    clips = [encoded(noise(n, 1.5 + n % 3 / 2)) for n in range(200)]
    size = write_as(kind, audio_table(clips), tmp_path / "a", rows=100).stat().st_size
    with web_server(tmp_path) as server:
        streamload.index(f"{server.url}/a", tmp_path / "out", jobs=1)
        assert server.sent < 1.3 * size
        server.sent, server.requests = 0, []
        assert len(loaded(tmp_path / "out")) == 200
        assert server.sent < 1.3 * size
        ranges = (re.findall(r"\d+", wanted) for _, wanted, _ in server.requests)
        sizes = [int(last) - int(first) for first, last in ranges]
        assert len(sizes) < 40 and sum(size for size in sizes if size > 1e6) > 0.4 * size


@pytest.mark.parametrize("dry_run", [False, True])
def test_what_has_no_ranges_is_refused_before_any_audio_is_read(tmp_path, table, dry_run):
    pq.write_table(table, tmp_path / "a.parquet", compression="zstd")
    write_stream(table, tmp_path / "a.arrow", rows=1, compression="lz4")
    with web_server(tmp_path) as server:
        for name, cause in {"a.parquet": "compressed with zstd", "a.arrow": "it is compressed"}.items():
            with pytest.raises(DataError, match=rf"(?s){name}.*{cause}.*streamload convert"):
                streamload.index(f"{server.url}/{name}", tmp_path / "out", dry_run=dry_run, **OPTIONS)
        assert server.sent < 100_000
