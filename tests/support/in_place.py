"""Sets of format 3, written row by row so that tests of reading choose where each payload lies."""

import zlib

import cramjam

from streamload.audio.codecs.decode import decode
from streamload.converting.output.folder import complete
from streamload.converting.output.receipts import Receipt, shard_name
from streamload.shards.format.file_table import Block, Place
from streamload.shards.format.index import Entry, Index, Payload
from streamload.shards.format.labels import Label, encode_label
from streamload.shards.format.seek_tables import add_table
from streamload.storage.location import Location
from streamload.units import to_micros


def write_set(out, rows, per_shard=20):
    """Each row is (id, encoded audio, place), and perhaps the first frame and the frames of a segment."""
    folder, receipts, sounds = Location.of(out), [], {}
    for first in range(0, len(rows), per_shard):
        entries, labels, places, tables = [], [], [], {}
        for number, (name, data, place, *segment) in enumerate(rows[first : first + per_shard], first):
            sound = sounds[data] = sounds.get(data) or decode(data)
            start, frames = segment or (0, len(sound.samples))
            payload = Payload(0, len(data), zlib.crc32(data), frames, start, sound.rate, sound.samples.shape[1])
            add_table(tables, data, payload, is_stretch=bool(segment))
            entries.append(Entry(to_micros(frames, sound.rate), 4, {"audio": payload}))
            labels.append(encode_label(Label(name, "word", {"number": number})))
            places.append({"audio": place})
        receipts.append(Receipt())
        file = folder / shard_name(first // per_shard, "idx")
        receipts[-1].write_index_in_place(file, Index.of(entries), labels, places, tables)
    complete(folder, receipts, [], owns_tars=False)
    return out


def loose_rows(files, url=None):
    """With `url`, the files are named as a server there has them."""
    return [
        (f.stem, f.read_bytes(), Place(f"{url}/{f.name}" if url else str(f), file_size=f.stat().st_size)) for f in files
    ]


def snappy_rows(files, container, url=None):
    """Writes the files' bytes as one Snappy stream, in blocks of 64 KiB as in a page of parquet."""
    stream, stored, blocks = b"".join(file.read_bytes() for file in files), bytearray(b"PAR1"), []
    for at in range(0, len(stream), 1 << 16):
        plain = stream[at : at + (1 << 16)]
        tags = bytes(cramjam.snappy.compress_raw(plain))[-(-len(plain).bit_length() // 7) :]
        blocks.append(Block(len(stored), len(tags), len(plain)))
        stored += tags
    container.write_bytes(stored)
    rows, at = [], 0
    for file in files:
        data = file.read_bytes()
        own = blocks[at >> 16 : ((at + len(data) - 1) >> 16) + 1]
        rows.append((file.stem, data, Place(url or str(container), at % (1 << 16), own, len(stored))))
        at += len(data)
    return rows
