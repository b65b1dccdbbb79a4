"""Where the files inside parquet and Arrow lie."""

import contextlib
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from benchmarks.range_server import web_server
from support.columnar import AUDIO, KINDS, PARQUET, audio_table, write_as, write_stream
from support.formats import read

from streamload.corpora.columnar.parquet_cells import ParquetCells
from streamload.corpora.options import FieldOption
from streamload.errors import CorpusError, DataError
from streamload.shards.format.file_table import unwrap
from streamload.storage.remote.client import Remote


def some_values(seed=0):
    """Like FLAC, float WAV and silence, with nulls, equal values and values around a block's size."""
    rng = np.random.default_rng(seed)
    floats = (rng.normal(0, 200, 60_000).round() / 32768).astype(np.float32).tobytes()
    values = [rng.bytes(size) for size in (65_532, 65_532, 1, 65_536, 150_000, 9_000, 70_000)]
    values += [floats, None, bytes(200_000), values[4], values[4], None, b"ab" * 70_000 + rng.bytes(99), floats]
    return values + values[::-1]


def by_range(path, blobs):
    """Each blob's value, taken from the file's bytes by its range alone."""
    data = path.read_bytes()
    with contextlib.closing(ParquetCells(Remote())) as cells:
        for blob in blobs:
            if blob is None:
                yield None
            elif blob.kind == "arrow":
                yield data[blob.offset : blob.offset + blob.size]
            else:
                value, place = cells.locate(blob)
                parts = (unwrap(data[at : at + size], length) for at, size, length in place.blocks)
                assert sum(block.length for block in place.blocks) < len(value) + 2 * 65536
                yield (b"".join(parts) or data)[place.offset : place.offset + len(value)]


def audio_blobs(source, **options):
    return [record.audio[0] if record.audio else None for record in read(source, **options)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("type", [AUDIO, pa.binary(), pa.large_binary()], ids=["nested", "binary", "large"])
def test_each_value_lies_in_its_range(tmp_path, kind, type):
    values = some_values()
    table = audio_table(values) if type == AUDIO else pa.table({"audio": pa.array(values, type)})
    path = write_as(kind, table, tmp_path / "a", rows=20)
    blobs = audio_blobs(path)
    assert list(by_range(path, blobs)) == values
    assert list(by_range(path, blobs[::-3])) == values[::-3]


@pytest.mark.parametrize("kind", PARQUET)
def test_a_column_that_allows_no_nulls(tmp_path, kind):
    values = list(filter(None, some_values()))
    table = pa.table([values], schema=pa.schema([pa.field("audio", pa.binary(), nullable=False)]))
    path = write_as(kind, table, tmp_path / "a.parquet")
    assert list(by_range(path, audio_blobs(path))) == values


@pytest.mark.parametrize("kind", ["dictionary", "plain", "stream", "file"])
def test_a_remote_file_with_two_columns_of_audio_is_read_once(tmp_path, kind):
    rng = np.random.default_rng(0)
    noisy, clean = ([rng.bytes(300_000) for _ in range(12)] for _ in range(2))
    clean[5] = None
    table = audio_table(noisy, clean=audio_table(clean)["audio"], text=list("abcdefghijkl"))
    path = write_as(kind, table, tmp_path / "a.bin", rows=6)
    with web_server(tmp_path) as server:
        records = read(f"{server.url}/a.bin", fields=(FieldOption("clean", "clean"),))
        assert [record.text for record in records] == list("abcdefghijkl")
        assert server.sent < 0.06 * path.stat().st_size
        blobs = [blob for record in records for blob in record.blobs()]
        assert list(by_range(path, blobs)) == [value for pair in zip(noisy, clean) for value in pair if value]
        assert server.sent < 1.06 * path.stat().st_size


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"compression": "zstd"}, "compressed with zstd"),
        ({"compression": "gzip"}, "compressed with gzip"),
        ({"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}, "a delta encoding"),
    ],
)
def test_pages_without_ranges_are_read_but_not_located(tmp_path, options, cause):
    pq.write_table(pa.table({"audio": [b"one", b"two"]}), tmp_path / "a.parquet", **options)
    blobs = audio_blobs(tmp_path / "a.parquet")
    with contextlib.closing(ParquetCells(Remote())) as cells:
        with pytest.raises(CorpusError, match=f"a.parquet.*{cause}"):
            cells.locate(blobs[0])
        assert list(map(cells.read, blobs)) == [b"one", b"two"]


def test_snappy_blocks_that_refer_to_each_other_are_refused(tmp_path):
    """The format allows a copy from further back than any of the usual compressors looks."""
    value, path = np.random.default_rng(0).bytes(65_532) + bytes(1000), tmp_path / "a.parquet"
    schema = pa.schema([pa.field("audio", pa.binary(), nullable=False)])
    pq.write_table(pa.table([[value]], schema=schema), path, use_dictionary=False, write_statistics=False)
    data = bytearray(path.read_bytes())
    copy = data.index(b"\xfe\x01\x00", data.index(value[65_500:65_532]) + 32)  # 64 bytes, from 1 back
    data[copy + 1] = 200
    path.write_bytes(data)
    assert len(pq.read_table(path)["audio"][0].as_py()) == len(value)
    with pytest.raises(CorpusError, match=r"a\.parquet.*Snappy blocks refer to each other"):
        list(by_range(path, audio_blobs(path)))


def test_arrow_that_pyarrow_cannot_leave_in_place(tmp_path):
    values = some_values()
    table = audio_table(values, lang=pa.array(["de", "en"] * 15).dictionary_encode())
    path = write_stream(table, tmp_path / "a.arrow", rows=20)
    assert list(by_range(path, audio_blobs(path))) == values
    assert [record.meta["lang"] for record in read(path)[:2]] == ["de", "en"]
    for codec in ("lz4", "zstd"):
        write_stream(audio_table(values), path, rows=20, compression=codec)
        assert [blob and blob.data for blob in audio_blobs(path)] == values


@pytest.mark.parametrize("kind", ["fallback", "version 2", "plain", "stream", "file"])
def test_damage_is_an_error_that_names_the_file(tmp_path, kind):
    rng = random.Random(0)
    values = [rng.randbytes(20) * 3 for _ in range(6)]
    path = write_as(kind, audio_table([*values, None, values[0]], text=list("abcdefgh")), tmp_path / "a.bin", rows=4)
    whole, refused = path.read_bytes(), 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(8, len(data))] = rng.randrange(256)
        path.write_bytes(data if rng.random() < 0.9 else data[: rng.randrange(8, len(data))])
        try:
            list(by_range(path, audio_blobs(path)))
        except DataError as error:
            refused += 1
            assert "a.bin" in str(error)
    assert refused
