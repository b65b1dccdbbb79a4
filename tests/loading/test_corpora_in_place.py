"""A corpus that is indexed where it lies loads as its converted set does."""

import contextlib
import itertools

import numpy as np
import pytest
from benchmarks.range_server import web_server
from support.options import random_options
from support.processes import wait_until
from support.recordings import corpus_of_kind, shards_of
from support.sets import ids, imprint, lengths, loader

import streamload
from streamload.storage.location import Location
from streamload.storage.prefetch.ranges import File, Ranges
from streamload.storage.prefetch.remote import RemoteReader

KINDS = ("files", "segments", "parquet")


@pytest.fixture(scope="module")
def in_one_order(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordered")
    for kind in KINDS:
        source = corpus_of_kind(kind, folder / kind, lengths(30), per_speaker=15)
        for make in (streamload.index, streamload.convert):
            make(source, folder / kind / make.__name__, shuffle=False, jobs=1)
    return folder


@pytest.mark.parametrize("seed", range(12))
def test_any_options_give_the_converted_sets_batches(in_one_order, seed):
    """Unshuffled, the two sets have the same rows, and so the same plan, crops and augmentation."""
    options, kind = random_options(np.random.default_rng(seed)) | {"buffer_mb": 100}, KINDS[seed % 3]
    options |= {"shuffle": False} if kind == "segments" else {}
    indexed, converted = (
        list(map(imprint, streamload.Loader(streamload.ShardDataset(in_one_order / kind / name, **options), 0)))
        for name in ("index", "convert")
    )
    assert indexed == converted != []


def test_loose_files_are_shuffled_as_a_conversion_shuffles_them(tmp_path):
    source = corpus_of_kind("files", tmp_path, [0.02] * 60)
    orders = []
    for make in (streamload.index, streamload.convert):
        make(source, tmp_path / make.__name__, shard_size=0.05, jobs=1)
        orders.append([label.id for shard in shards_of(tmp_path / make.__name__) for label in shard.labels()])
    assert orders[0] == orders[1] != sorted(orders[0])


def test_parquet_is_shuffled_in_pieces_that_one_request_serves(tmp_path):
    source = corpus_of_kind("parquet", tmp_path, lengths(96, 4, 8), per_speaker=24)
    with web_server(tmp_path) as server:
        streamload.index(f"{server.url}/train.parquet", tmp_path / "set", shard_size=1000, jobs=1)
        (shard,) = shards_of(tmp_path / "set")
        numbers = [int(label.id[-4:]) for label in shard.labels()]
        assert 3 <= sum(after != before + 1 for before, after in itertools.pairwise(numbers)) <= 12
        sent, requests = server.sent, len(server.requests)
        assert len(set(ids(loader(tmp_path / "set", max_duration=60)))) == 96
        sent, requests = server.sent - sent, len(server.requests) - requests
    assert sent <= 1.3 * source.stat().st_size and sent / requests > 1e6


def test_a_block_that_two_windows_share_joins_no_requests_across_a_gap(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100_000))
    with web_server(tmp_path) as server, contextlib.closing(RemoteReader(1e8, None)) as reader:
        file = File(Location(f"{server.url}/file"), 0)
        for offsets in ([90_000], [0, 90_000, 90_010]):
            reader.expect(Ranges(file, np.array(offsets), np.full(len(offsets), 10)), first=False)
        assert wait_until(lambda: server.sent >= 30) and reader.read((file, 90_010, 10)) == bytes(10)
        assert server.sent == 30
