import io
import json
import os
import re
import signal as signals
import subprocess
import sys
import tarfile

import numpy as np
import psutil
import pytest
import soundfile
import webdataset
from support.processes import cli, wait_until
from support.sets import RATE, ROOT, ids, lengths, loader, make_corpus, make_shards, signal, write_manifest

import streamload


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rows_of(manifest):
    return [json.loads(line) for line in manifest.read_text().splitlines()]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus"), lengths(80))


def test_stock_webdataset_and_tar_read_the_shards(manifest, tmp_path):
    summary = streamload.convert(manifest, tmp_path, features="fbank", shard_size=0.5)
    tars = sorted(map(str, tmp_path.glob("*.tar")))
    assert (summary.samples, summary.shards) == (80, len(tars)) and summary.hours == pytest.approx(
        sum(lengths(80)) / 3600
    )
    assert all(0.35e6 < os.path.getsize(tar) < 0.6e6 for tar in tars)
    found = list(webdataset.WebDataset(tars, shardshuffle=False))
    assert len(found) == 80
    for sample in found:
        name = json.loads(sample["json"])["id"]
        assert sample["wav"] == (manifest.parent / f"{name}.wav").read_bytes() and sample["llc"]
    listed = subprocess.run(["tar", "-tf", tars[0]], capture_output=True, text=True, check=True)
    assert listed.stdout.split()[:3] == [f"{found[0]['__key__']}.{suffix}" for suffix in ("wav", "llc", "json")]
    settings = json.loads((tmp_path / "manifest.json").read_text())["features"]["settings"]
    assert (settings["sample_rate"], settings["num_mel_bins"], settings["high_freq"]) == (RATE, 80, -400)


def test_awkward_ids_survive(manifest, tmp_path):
    names = ["utt_sp0.9", "utt_sp0_9", "a/b", "../up", "with space", "语音", "x" * 200, "x" * 199, "-rf", "__meta__"]
    audio = str(manifest.parent / "utt0000.wav")
    source = write_manifest(tmp_path / "m.jsonl", [{"id": n, "audio_filepath": audio, "text": n} for n in names])
    streamload.convert(source, tmp_path / "out", start_column="none")
    (tar,) = (tmp_path / "out").glob("*.tar")
    assert sorted(ids(loader(tmp_path / "out"))) == sorted(names)
    assert sorted(json.loads(s["json"])["id"] for s in webdataset.WebDataset(str(tar), shardshuffle=False)) == sorted(
        names
    )
    with tarfile.open(tar) as archive:
        assert all(re.fullmatch(r"[\w-]+\.(wav|json)", m.name, re.ASCII) and not m.pax_headers for m in archive)


def test_lengths_come_from_decoding(manifest, tmp_path):
    row = {"audio_filepath": str(manifest.parent / "utt0000.wav"), "text": "a", "duration": 99}
    summary = streamload.convert(write_manifest(tmp_path / "m.jsonl", [row]), tmp_path / "out")
    assert summary.hours * 3600 == pytest.approx(lengths(1)[0])


def test_resampling_and_channel_choice(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write(tmp_path / "a.wav", np.outer(tone, [0.2, 0.6]), 44100)
    with pytest.raises(streamload.DataError, match=r"2 channels.*channel option"):
        streamload.convert(tmp_path, tmp_path / "out", features="fbank")
    streamload.convert(tmp_path, tmp_path / "out", sample_rate=8000, channel="mix")
    (batch,) = loader(tmp_path / "out")
    assert (
        np.abs(batch["audio"][0].numpy() - 0.4 * np.sin(2 * np.pi * 440 * np.arange(8000) / 8000))[100:-100].max()
        < 1e-3
    )


@pytest.mark.parametrize("options", [{}, {"audio": "flac", "features": "fbank"}, {"audio": "opus"}])
def test_the_same_bytes_for_any_number_of_jobs(manifest, tmp_path, options):
    for jobs in (1, 3):
        streamload.convert(manifest, tmp_path / str(jobs), jobs=jobs, shard_size=0.1, **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert streamload.verify(tmp_path / "3", decode=True) == []


def test_the_shards_do_not_depend_on_where_the_corpus_lies(tmp_path):
    here, there = (contents(make_shards(tmp_path / name, lengths(30), shard_size=0.2)) for name in ("here", "there"))
    assert here.pop(".receipts") != there.pop(".receipts") and here == there


def test_the_corpus_is_shuffled_by_seed(manifest, tmp_path):
    def order(name, **options):
        streamload.convert(manifest, tmp_path / name, shard_size=0.5, **options)
        tars = sorted(map(str, (tmp_path / name).glob("*.tar")))
        return [sample["__key__"] for sample in webdataset.WebDataset(tars, shardshuffle=False)]

    plain, first, second = order("plain", shuffle=False), order("first"), order("second", seed=1)
    assert plain == sorted(first) == sorted(second) and len({tuple(plain), tuple(first), tuple(second)}) == 3


def test_a_long_recording_is_decoded_once(tmp_path):
    for name in "abc":
        soundfile.write(tmp_path / f"{name}.wav", signal(name, 20), RATE)
    log = tmp_path / "log"
    (tmp_path / "wav.scp").write_text("".join(f"{n} echo {n} >> {log}; cat {tmp_path}/{n}.wav |\n" for n in "abc"))
    segments = [(f"{second:02d}{name}", name, second) for second in range(20) for name in "abc"]
    (tmp_path / "segments").write_text("".join(f"{u} {r} {s} {s + 1}\n" for u, r, s in segments))
    (tmp_path / "text").write_text("".join(f"{u} hello\n" for u, _, _ in segments))
    with pytest.raises(streamload.DataError, match="--allow-shell"):
        streamload.convert(tmp_path, tmp_path / "out")
    assert not log.exists()
    streamload.convert(tmp_path, tmp_path / "out", allow_shell=True, shard_size=0.1, jobs=2)
    assert sorted(log.read_text().split()) == ["a", "b", "c"]
    for batch in loader(tmp_path / "out"):
        for name, row in zip(batch["id"], batch["audio"].numpy()):
            assert np.array_equal(row, signal(name[2], 20)[int(name[:2]) * RATE :][:RATE])


@pytest.mark.parametrize("fault", ["missing", "empty", "garbage", "no samples", "duplicate"])
def test_a_bad_item_stops_the_run_or_is_listed(tmp_path, fault):
    source = make_corpus(tmp_path, lengths(6))
    victim = tmp_path / "utt0003.wav"
    if fault == "missing":
        victim.unlink()
    elif fault == "duplicate":
        source.write_text(source.read_text().replace('"id": "utt0003"', '"id": "utt0001"'))
    elif fault == "no samples":
        soundfile.write(victim, np.zeros(0), RATE)
    else:
        victim.write_bytes(b"" if fault == "empty" else b"not audio" * 50)
    cause = r"duplicate id.*manifest\.jsonl:2" if fault == "duplicate" else r"utt0003\.wav"
    with pytest.raises(streamload.DataError, match=rf"manifest\.jsonl:4.*{cause}.*--on-error skip"):
        streamload.convert(source, tmp_path / "out", jobs=2, shard_size=0.02)
    assert not (tmp_path / "out" / "manifest.json").exists()
    summary = streamload.convert(source, tmp_path / "out", on_error="skip", shard_size=0.02)
    (skipped,) = rows_of(tmp_path / "out" / "skipped.jsonl")
    assert (summary.samples, summary.skipped) == (5, 1) and skipped["where"].endswith("manifest.jsonl:4")
    assert len(ids(loader(tmp_path / "out"))) == 5


def test_a_rerun_makes_only_what_changed(tmp_path):
    source = make_corpus(tmp_path / "corpus", lengths(40))
    shards = streamload.convert(source, tmp_path / "out", shard_size=0.1).shards
    whole = contents(tmp_path / "out")
    assert streamload.convert(source, tmp_path / "out", shard_size=0.1).reused == shards
    (tmp_path / "out" / "shard-000002.tar").unlink()
    assert streamload.convert(source, tmp_path / "out", shard_size=0.1).reused == shards - 1
    assert contents(tmp_path / "out") == whole
    soundfile.write(tmp_path / "corpus" / "utt0000.wav", -signal("utt0000", lengths(1)[0]), RATE)
    assert streamload.convert(source, tmp_path / "out", shard_size=0.1, overwrite=True).reused == shards - 1


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_finished_set_outlives_its_source(tmp_path, on_error):
    out = make_shards(tmp_path, lengths(20))
    whole = contents(out)
    for path in (tmp_path / "corpus").glob("*[1-9].wav"):
        path.unlink()
    with pytest.raises(streamload.DataError, match="--overwrite"):
        streamload.convert(tmp_path / "corpus/manifest.jsonl", out, shard_size=0.5, on_error=on_error)
    assert contents(out) == whole


def test_the_input_is_never_replaced(tmp_path):
    out = make_shards(tmp_path, lengths(20))
    manifest = (tmp_path / "corpus/manifest.jsonl").rename(tmp_path / "corpus/manifest.json")
    for source, folder in ((out / "shard-*.tar", out), (manifest, manifest.parent)):
        before = contents(folder)
        with pytest.raises(streamload.DataError, match="replaced; choose another folder"):
            streamload.convert(source, folder, overwrite=True)
        assert contents(folder) == before


def test_numpy_numbers_serve_as_options(tmp_path):
    options = {"sample_rate": np.int64(8000), "channel": np.int64(0), "seed": np.int64(1)}
    out = make_shards(tmp_path, lengths(9), features=streamload.Fbank(num_mel_bins=np.int64(23)), **options)
    mix = streamload.Mix({out: np.float32(1)}, hours=np.float64(0.001))
    running = loader(
        mix, np.int64(1), max_duration=np.float32(4), chunks=streamload.Chunks(np.float64(0.25)), **options
    )
    assert next(iter(running))["audio"].shape[1] == 2000 and json.dumps(running.state_dict())


def test_old_shards_never_mix_with_new_ones(manifest, tmp_path):
    streamload.convert(manifest, tmp_path / "out", shard_size=0.1)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    before, other = contents(tmp_path / "out"), make_corpus(tmp_path / "other", lengths(5), "new")
    with pytest.raises(streamload.DataError, match="--overwrite"):
        streamload.convert(other, tmp_path / "out")
    assert contents(tmp_path / "out") == before
    streamload.convert(other, tmp_path / "out", overwrite=True)
    streamload.convert(other, tmp_path / "clean")
    assert contents(tmp_path / "out") == contents(tmp_path / "clean") | {"notes.txt": b"mine"}


def test_someone_elses_tars_are_not_overwritten(manifest, tmp_path):
    (tmp_path / "shard-000000.tar").write_bytes(b"precious")
    with pytest.raises(streamload.DataError, match="--overwrite"):
        streamload.convert(manifest, tmp_path)
    assert contents(tmp_path) == {"shard-000000.tar": b"precious"}


@pytest.fixture
def gated(tmp_path):
    """A Kaldi directory in which one late recording waits until the file `gate` exists."""
    folder = tmp_path / "kaldi"
    make_corpus(folder, lengths(40)).unlink()
    wait = f"touch {tmp_path}/waiting; for i in $(seq 600); do [ -e {tmp_path}/gate ] && break; sleep 0.1; done;"
    commands = [f"utt{n:04d} {wait if n == 33 else ''} cat {folder}/utt{n:04d}.wav |\n" for n in range(40)]
    (folder / "wav.scp").write_text("".join(commands))
    yield folder
    (tmp_path / "gate").touch()


GATED_OPTIONS = {"allow_shell": True, "shuffle": False, "shard_size": 1}


@pytest.mark.parametrize("stop", [signals.SIGINT, signals.SIGKILL])
def test_an_interrupted_run_is_incomplete_and_carries_on(gated, tmp_path, stop):
    out = tmp_path / "out"
    command = [sys.executable, ROOT / "tools/convert_corpus.py", gated, out, "--allow-shell", "--no-shuffle"]
    command += ["--shard-size", "1", "--jobs", "2"]
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signals.signal(signals.SIGINT, signals.SIG_DFL)
    )
    assert wait_until((tmp_path / "waiting").exists)
    jobs = psutil.Process(process.pid).children()
    process.send_signal(stop)
    assert process.wait(20) != 0
    assert jobs and wait_until(lambda: not any(j.is_running() and j.status() != "zombie" for j in jobs))
    (tmp_path / "gate").touch()
    assert b"Traceback" not in process.communicate(timeout=20)[1]
    with pytest.raises(streamload.DataError, match="not a finished shard set"):
        loader(out)

    first = (out / "shard-000000.tar").stat().st_mtime_ns
    assert "already there" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    streamload.convert(gated, tmp_path / "clean", **GATED_OPTIONS)
    assert (out / "shard-000000.tar").stat().st_mtime_ns == first and contents(out) == contents(tmp_path / "clean")


def test_parts_give_the_same_bytes_and_finishing_needs_them_all(manifest, tmp_path):
    def run(*extra):
        return cli("convert", manifest, tmp_path / "parts", "--shard-size", 0.1, "--jobs", 1, *extra)

    for part in ("1/3", "3/3"):
        assert run("--part", part).returncode == 0
    refused = run("--finish")
    assert (
        refused.returncode == 1 and "--part 2/3 " in refused.stderr and not (tmp_path / "parts/manifest.json").exists()
    )
    assert run("--part", "2/3").returncode == run("--finish").returncode == 0
    streamload.convert(manifest, tmp_path / "whole", shard_size=0.1)
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_dask_gives_the_same_bytes_when_a_worker_is_killed(gated, tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    from distributed import LocalCluster

    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", scheduler_port=0, dashboard_address=None
    )
    with cluster, ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            streamload.convert, gated, tmp_path / "dask", scheduler=cluster.scheduler_address, **GATED_OPTIONS
        )
        assert wait_until((tmp_path / "waiting").exists, 60)
        workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
        (busy,) = [w for w in workers if any("waiting" in " ".join(c.cmdline()) for c in w.children())]
        busy.kill()
        (tmp_path / "gate").touch()
        assert running.result(120).samples == 40
    streamload.convert(gated, tmp_path / "local", **GATED_OPTIONS)
    assert contents(tmp_path / "dask") == contents(tmp_path / "local")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_each_job_has_one_compute_thread_whatever_the_environment_says(tmp_path, method):
    (tmp_path / "main.py").write_text(f"""
import multiprocessing, threadpoolctl
import streamload.converting.output.make_shard
from streamload.converting.parallel import run_jobs
def threads(_):
    return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
if __name__ == "__main__":
    multiprocessing.set_start_method({method!r})
    threadpoolctl.threadpool_limits(8)
    print(run_jobs(threads, range(3), 3, seconds=float, jobs=2))
""")
    environment = os.environ | {"OMP_NUM_THREADS": "8", "OPENBLAS_NUM_THREADS": "8"}
    done = subprocess.run(
        [sys.executable, tmp_path / "main.py"], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "[1, 1, 1]\n", done.stderr


def test_parquet_loads_as_datasets_loads_it(manifest, tmp_path):
    import datasets

    clips = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(manifest.parent.glob("*.wav"))]
    table = datasets.Dataset.from_dict(
        {"id": [clip["path"] for clip in clips], "audio": clips, "text": list(map(str, range(80)))}
    )
    table.cast_column("audio", datasets.Audio(decode=False)).to_parquet(tmp_path / "a.parquet", batch_size=7)
    theirs = {
        row["id"]: row
        for row in datasets.Dataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=tmp_path / "cache")
    }
    streamload.convert(tmp_path / "a.parquet", tmp_path / "out", shard_size=0.5)
    for batch in loader(tmp_path / "out"):
        for name, text, row, length in zip(batch["id"], batch["text"], batch["audio"].numpy(), batch["audio_lens"]):
            expected = theirs.pop(name)
            assert text == expected["text"]
            assert np.array_equal(row[:length], soundfile.read(io.BytesIO(expected["audio"]["bytes"]))[0])
    assert not theirs
