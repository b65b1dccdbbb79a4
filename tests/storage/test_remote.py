import logging
import multiprocessing
import shutil
import sys
import threading
import time
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from benchmarks.range_server import RangeHandler, web_server
from support.processes import wait_until
from support.servers import s3_server
from support.sets import ids, imprint, lengths, loader, make_corpus

import streamload
from streamload.converting import run
from streamload.shards.reader import SetReader
from streamload.storage.location import Location
from streamload.storage.prefetch import cache
from streamload.storage.prefetch.ranges import File, Ranges
from streamload.storage.prefetch.read_ahead import ReadAhead

QUICK = {"timeout": 0.5, "retries": 2}


def batches(source, **options):
    return list(map(imprint, loader(source, 2, buffer_mb=1, **options)))


def size_of(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def test_the_same_batches_with_each_byte_read_about_once(shards):
    with web_server(shards) as server:
        assert batches(server.url) == batches(shards)
        assert server.sent <= 1.1 * size_of(shards)
        assert streamload.verify(server.url, jobs=1) == []


def test_indexes_are_fetched_side_by_side(shards):
    waiting, overlapped = threading.Lock(), threading.Event()

    class AwaitingCompany(RangeHandler):
        def serve(self, path, fault):
            if path.endswith(".idx") and self.headers["Range"].startswith("bytes=0-"):  # and not its labels
                if waiting.acquire(blocking=False):
                    overlapped.wait(5)
                    waiting.release()
                else:
                    overlapped.set()
            super().serve(path, fault)

    with web_server(shards, handler=AwaitingCompany) as server:
        assert ids(loader(server.url)) == ids(loader(shards)) and overlapped.is_set()


@pytest.mark.parametrize("fault", ["reset", "close", "stall", 503])
def test_passing_faults_change_nothing(shards, fault):
    with web_server(
        shards, lambda path, number: fault if number % (40 if fault == "stall" else 7) == 1 else None
    ) as server:
        assert batches(server.url, storage_options={"timeout": 1, "retries": 8}) == batches(shards)
        assert any(met == fault for *_, met in server.requests)


def test_a_retry_continues_from_the_byte_reached(shards):
    with web_server(shards, lambda path, number: "close" if number < 3 else None) as server:
        data = Location.of(f"{server.url}/shard-000000.tar", QUICK).read(1000, 400_000)
    assert data == (shards / "shard-000000.tar").read_bytes()[1000:401_000] and server.sent == 400_000


@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "503"), (403, "403"), ("stall", "timed out"), ("ignore range", "ignores Range")]
)
def test_lasting_faults_are_clear_bounded_and_never_skipped(shards, fault, cause):
    with web_server(shards, lambda path, number: fault if path.endswith(".tar") else None) as server:
        with pytest.raises(streamload.StorageError, match=rf"shard-\d+\.tar.*{cause}"):
            list(loader(server.url, 1, storage_options={"timeout": 0.2, "retries": 1}, on_error="skip"))
        assert len(server.requests) < 1000


def test_remote_damage_is_named(shards, tmp_path):
    damaged = shutil.copytree(shards, tmp_path / "copy")
    (damaged / "shard-000001.tar").write_bytes((shards / "shard-000001.tar").read_bytes()[:100_000])
    (damaged / "shard-000002.tar").unlink()
    with web_server(damaged) as server:
        with pytest.raises(streamload.DataError, match=r"shard-00000[12]\.tar, sample \d+"):
            batches(server.url)
        assert batches(server.url, on_error="skip") == batches(damaged, on_error="skip")


@pytest.mark.parametrize("fault", [404, 500])
def test_errors_and_logs_show_no_credentials(shards, fault, caplog):
    caplog.set_level(logging.DEBUG)
    with web_server(shards, lambda path, number: fault if "shard-000001.tar" in path else None) as server:
        url = server.url.replace("://", "://user:hunter2@") + "/?X-Amz-Signature=hunter2"
        with pytest.raises((streamload.DataError, streamload.StorageError), match="shard-000001") as caught:
            list(loader(url, storage_options={"retries": 0}, on_error="skip", max_skips=3))
        assert all(path.endswith("?X-Amz-Signature=hunter2") for path, *_ in server.requests)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_reading_ahead_fills_the_cap_and_no_more(shards):
    with web_server(shards) as server:
        reader, file = ReadAhead(160_000, None), File(Location(f"{server.url}/shard-000000.tar"), 0)
        reader.expect(Ranges(file, np.arange(80) * 5000, np.full(80, 5000)))
        data = (shards / "shard-000000.tar").read_bytes()
        for used in (0, 40):
            assert all(reader.read((file, at * 5000, 5000)) == data[at * 5000 :][:5000] for at in range(used))
            assert wait_until(lambda used=used: server.sent >= used * 5000 + 150_000)
            time.sleep(0.1)
            assert server.sent <= used * 5000 + 160_000
        reader.close()


def test_remote_tars_can_be_streamed_indexed_and_converted(shards, tmp_path):
    expected = sorted(ids(loader(shards)))
    with web_server(shards) as server:
        pattern = f"{server.url}/shard-{{000000..{len(list(shards.glob('*.tar'))) - 1:06d}}}.tar"
        streamload.index(pattern, tmp_path / "index", jobs=2)
        streamload.convert(pattern, tmp_path / "converted")
        for source in (pattern, tmp_path / "index", tmp_path / "converted"):
            assert sorted(ids(loader(source, 2))) == expected


def test_a_shared_cache_spares_the_second_epoch_and_survives_damage(shards, tmp_path):
    with web_server(shards) as server:
        for _ in range(3):
            server.requests.clear()
            assert batches(server.url, cache_dir=tmp_path) == batches(shards)
            fetched = [path for path, *_ in server.requests if path.endswith(".tar")]
            assert len(fetched) == len(set(fetched))
        assert not fetched
        for block in tmp_path.glob("*.block"):
            block.write_bytes(block.read_bytes()[:-9] + bytes(9))
        assert batches(server.url, cache_dir=tmp_path) == batches(shards)


def test_blocks_that_were_cached_while_a_tar_was_replaced_do_no_harm_once_it_is_back(shards, tmp_path):
    served, options = shutil.copytree(shards, tmp_path / "served"), {"cache_dir": tmp_path / "cache"}
    with web_server(served) as server:
        shutil.copy(shards / "shard-000001.tar", served / "shard-000000.tar")
        with pytest.raises(streamload.DataError, match=r"shard-000000\.tar"):
            batches(server.url, **options)
        first_tar = SetReader(Location.of(server.url)).shard(0).tar
        cache.DiskCache(str(tmp_path / "cache"), 1e8).read_many(*first_tar, [(0, 10)])  # as reading ahead may
        shutil.copy(shards / "shard-000000.tar", served)
        assert batches(server.url, **options) == batches(shards)


def _churn(url, folder):
    cache.BLOCK = 50_000
    churning = cache.DiskCache(str(folder), 300_000)
    for version in range(5000):
        churning.read_many(Location(f"{url}/shard-000000.tar"), version, [(0, 400_000)])


def test_the_cache_keeps_its_cap_when_sharers_are_killed(shards, tmp_path):
    with web_server(shards) as server:
        for round in range(1, 4):
            sharers = [
                multiprocessing.get_context("fork").Process(target=_churn, args=(server.url, tmp_path))
                for _ in range(3)
            ]
            for sharer in sharers:
                sharer.start()
            assert wait_until(lambda round=round: len(server.requests) > 60 * round)
            for sharer in sharers:
                sharer.kill()
                sharer.join()
            assert 0 < size_of(tmp_path, "*.block") + size_of(tmp_path, "incoming") <= 300_000
        assert batches(server.url, cache_dir=tmp_path, cache_mb=1.2) == batches(shards)
        assert size_of(tmp_path, "*.block") <= 1.2e6


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / "store" / "bucket").mkdir(parents=True)
    with s3_server(shutil.which("rclone") or pytest.skip("rclone is not installed"), tmp_path / "store") as options:
        yield options


def test_converting_to_and_loading_from_s3(s3, tmp_path):
    manifest, url = make_corpus(tmp_path / "corpus", lengths(60)), "s3://bucket/set"
    made = streamload.convert(manifest, url, shard_size=0.4, jobs=2, storage_options=s3)
    assert streamload.convert(manifest, url, shard_size=0.4, jobs=1, storage_options=s3).reused == made.shards > 1
    streamload.convert(manifest, tmp_path / "local", shard_size=0.4)
    stored, local = (
        {p.name: p.read_bytes() for p in f.iterdir()} for f in (tmp_path / "store/bucket/set", tmp_path / "local")
    )
    assert stored == local
    assert batches(url, storage_options=s3) == batches(tmp_path / "local")
    assert streamload.verify(url, storage_options=s3) == []

    streamload.index(f"{url}/shard-*.tar", tmp_path / "index", storage_options=s3)
    assert len(ids(loader(tmp_path / "index", 1, storage_options=s3))) == 60
    Location.of(f"{url}/shard-000000.tar", s3).write(local["shard-000000.tar"][:50_000])
    with pytest.raises(streamload.DataError, match=r"shard-000000\.tar, sample \d+.*cut short"):
        batches(url, storage_options=s3)
    wrong = s3 | {"secret": "hunter2", "retries": 0}
    with pytest.raises(streamload.StorageError, match=r"s3://bucket/set/manifest\.json") as caught:
        loader(url, storage_options=wrong)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_client_names_its_extra(monkeypatch):
    for module in ("gcsfs", "gcsfs.core"):  # another test may have imported both
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="'gs' extra"):
        loader("gs://bucket/set")


def test_parquet_by_url_and_pattern(tmp_path):
    make_corpus(tmp_path, [0.2, 0.3])
    for n in range(2):
        row = {"id": f"u{n}", "audio": {"bytes": (tmp_path / f"utt000{n}.wav").read_bytes()}, "text": f"t{n}"}
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"train-{n}.parquet")
    with web_server(tmp_path) as server:
        streamload.convert(f"{server.url}/train-{{0..1}}.parquet", tmp_path / "out", jobs=1)
    got = {sample["text"]: sample["duration"] for sample in streamload.ShardSet(tmp_path / "out")}
    assert got == {"t0": 0.2, "t1": 0.3}


def test_remote_folders_with_a_dot_and_sets_derived_on_s3(s3, tmp_path):
    make_corpus(tmp_path / "store/bucket/audio/v1.0", [0.2, 0.3]).unlink()
    options = {"storage_options": s3}
    assert streamload.convert("s3://bucket/audio", "s3://bucket/old/set", jobs=1, **options).samples == 2
    streamload.add_fields(
        "s3://bucket/old/set", "s3://bucket/old/more", lambda b: {"n": [streamload.Array([7])] * 2}, **options
    )
    moved = shutil.copytree(tmp_path / "store/bucket/old", tmp_path / "moved")
    for batches in (loader("s3://bucket/old/more", **options), loader(moved / "more")):
        assert [row for batch in batches for row in batch["n"].tolist()] == [[7], [7]]


def test_a_conversion_stops_when_another_takes_its_folder_on_s3(s3, tmp_path, monkeypatch):
    def after_a_rival(*arguments, **options):
        monkeypatch.setattr(run, "run_jobs", run_jobs)
        streamload.convert([{"id": "second"}], "s3://bucket/set", storage_options=s3)
        return run_jobs(*arguments, **options)

    run_jobs = run.run_jobs
    monkeypatch.setattr(run, "run_jobs", after_a_rival)
    with pytest.raises(streamload.DataError, match="another conversion has taken"):
        streamload.convert([{"id": "first"}], "s3://bucket/set", storage_options=s3)
    assert [sample["id"] for sample in streamload.ShardSet("s3://bucket/set", storage_options=s3)] == ["second"]
    assert streamload.verify("s3://bucket/set", jobs=1, storage_options=s3) == []
