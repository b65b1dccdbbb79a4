"""Parquet and Arrow files, in each of the ways that their usual writers store embedded audio."""

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

AUDIO = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_CHUNKED = {"use_content_defined_chunking": {"min_chunk_size": 1 << 16, "max_chunk_size": 1 << 18}}
_SMALL_PAGES = {"data_page_size": 1 << 17, "write_batch_size": 2}
_FALLBACK = {"dictionary_pagesize_limit": 1 << 17, **_SMALL_PAGES}

# The first three have the options of `datasets` up to 4.0, up to 4.5, and since, with smaller pages.
PARQUET = {
    "dictionary": {"dictionary_pagesize_limit": 1 << 30},
    "chunked": {"write_page_index": True, "dictionary_pagesize_limit": 1 << 17, **_CHUNKED},
    "plain": {"compression": "none", "use_dictionary": False, "write_page_index": True, **_CHUNKED},
    "fallback": _FALLBACK,
    "version 2": {"data_page_version": "2.0", "write_page_checksum": True, **_FALLBACK},
    "version 2, plain": {"data_page_version": "2.0", "compression": "none", **_FALLBACK},
    "format 1.0": {"version": "1.0", "write_statistics": False},
}


def audio_table(values, **columns):
    """`datasets`' column of audio, with a null for None."""
    cells = [value and {"bytes": value, "path": f"{n}.wav"} for n, value in enumerate(values)]
    return pa.table({"audio": pa.array(cells, AUDIO), **columns})


def write_stream(table, path, rows=None, **options):
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def write_as(kind, table, path, rows=None):
    if kind == "stream":
        write_stream(table, path, rows)
    elif kind == "file":
        pyarrow.feather.write_feather(table, path, compression="uncompressed", chunksize=rows)
    else:
        pq.write_table(table, path, row_group_size=rows, **PARQUET[kind])
    return path


KINDS = [*PARQUET, "stream", "file"]
