import gzip
import json
import tarfile

import fsspec
import pytest
import webdataset
from support.formats import encoded, holds, noise, pack, put, read, sound

from streamload.corpora.options import ReadOptions
from streamload.corpora.tars.patterns import expand
from streamload.corpora.tars.reader import scan
from streamload.errors import DataError
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote

KEYS = ["utt_sp0.9", "utt_sp0.8", "v1.0/说话人 1", "x" * 200]
PAIRS = {name: data for n in range(2) for name, data in [(f"{n}.wav", encoded(noise(n, 0.02))), (f"{n}.txt", b"t")]}


def scanned(tar, **options):
    return [(record, data.get("audio")) for record, data in scan(Location(str(tar)), ReadOptions(**options))]


def urls_of(source, **options):
    return [tar.url for tar in expand(source, Remote(), **options)]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
def test_tars_written_by_webdataset(tmp_path, name):
    with open(tmp_path / name, "wb") as file, webdataset.TarWriter(file, compress=name.endswith("gz")) as writer:
        for n, key in enumerate(KEYS):
            labels = {"id": 1, "text": f"t{n}", "start": 5, "Speaker": "s"}
            writer.write({"__key__": key, "flac": encoded(noise(n), "FLAC"), "json": labels, "pyd": {}})
    samples = scanned(tmp_path / name)
    assert [record for record, _ in samples] == read(tmp_path / name)
    assert [record.id for record, _ in samples] == KEYS
    for n, (record, data) in enumerate(samples):
        assert (record.text, record.meta) == (f"t{n}", {"id": 1, "start": 5, "speaker": "s"})
        assert data == encoded(noise(n), "FLAC") and holds(record, noise(n))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_and_offsets_agree_with_tarfile(tmp_path, format):
    key = "d" * 90 + "/" + "é" * 40
    tar = pack(tmp_path / "a.tar", {f"./{key}.txt": "\ufeffhi\r\n".encode(), f"./{key}.WAV": b"abc"}, format=format)
    ((record, _),) = scanned(tar)
    with tarfile.open(tar) as theirs:
        offset = theirs.getmembers()[1].offset_data
    assert (record.id, record.text, record.audio[0].offset, record.audio[0].size) == (key, "hi", offset, 3)


def test_fields_with_several_dots(tmp_path):
    tar = pack(
        tmp_path / "a.tar", {"k.audio.wav": b"a", "k.speaker.txt": b"s", "k.transcript.txt": b"t", "._k.wav": b""}
    )
    assert [(r.id, r.text, r.meta, data) for r, data in scanned(tar)] == [("k", "t", {"speaker": "s"}, b"a")]
    tar = pack(tmp_path / "b.tar", {"k.clean.wav": b"c", "k.de": b"t", "k.noisy.wav": b"n"})
    samples = scanned(tar, audio_column="noisy.wav", text_column="de")
    assert [(record.id, record.text, data) for record, data in samples] == [("k", "t", b"n")]


def test_own_shards_give_back_their_labels(tmp_path):
    labels = {"id": "a b/c.9", "text": " t", "meta": {"duration": 1, "id": 2}, "turns": [[0, 1.5, "s"]]}
    (record,) = read(pack(tmp_path / "a.tar", {"k.flac": b"a", "k.json": json.dumps(labels).encode(), "k.llc": b"f"}))
    assert (record.id, record.text, record.meta, record.turns) == ("a b/c.9", " t", labels["meta"], [(0, 1.5, "s")])


@pytest.mark.parametrize("load", [scanned, read])
def test_a_tar_cut_anywhere_is_an_error(tmp_path, load):
    whole = pack(tmp_path / "a.tar", PAIRS).read_bytes()
    end = 2 * (1536 + 1024) + 1024
    assert len(load(put(tmp_path / "a.tar", whole[:end]))) == 2
    for size in {*range(0, end, 512), *range(1, end, 173), end - 1}:
        with pytest.raises(DataError, match=r"a\.tar: the tar is cut"):
            load(put(tmp_path / "a.tar", whole[:size]))
    for size in (100, -4):
        with pytest.raises(DataError, match="cut"):
            load(put(tmp_path / "a.tgz", gzip.compress(whole)[:size]))


def test_damaged_tars(tmp_path):
    whole = pack(tmp_path / "a.tar", PAIRS).read_bytes()
    huge = tarfile.TarInfo("a.wav")
    huge.size = 1 << 40
    for content, message in [
        (whole[:2560] + b"9" + whole[2561:], "header at byte 2560"),
        (whole[:2560] + bytes(1024) + whole[3584:], "follows the end mark"),
        (whole + whole, "follows the end mark"),
        (b"BZh9" * 999, "not a tar"),
        (huge.tobuf(tarfile.GNU_FORMAT), "limit"),
    ]:
        with pytest.raises(DataError, match=message):
            scanned(put(tmp_path / "a.tar", content))
    with pytest.raises(DataError, match="Pickles"):
        scanned(pack(tmp_path / "a.tar", {"a.data": b"x"}))
    faulty = read(pack(tmp_path / "a.tar", {"README.txt": b"", "a.txt": b"t", "b.wav": b"x", "b.json": b"{"}))
    assert all(cause in record.problem for record, cause in zip(faulty, ["no audio", "JSON"], strict=True))


def test_pipes(tmp_path):
    tar = pack(tmp_path / "a.tar", PAIRS)
    assert [data for _, data in scanned(f"pipe:gzip -c {tar}")] == [PAIRS["0.wav"], PAIRS["1.wav"]]
    for command, message in [
        (f"cat {tar}; exit 3", "status 3"),
        ("exit 4", "status 4"),
        (f"head -c 2560 {tar}", "cut"),
    ]:
        with pytest.raises(DataError, match=message):
            scanned(f"pipe:{command}")
    tar = pack(tmp_path / "b.tar", PAIRS | {"2.wav": b"x", "3.wav": b"x"})
    abandoned = scan(Location(f"pipe:cat {tar} /dev/zero"), ReadOptions())
    assert next(abandoned)[0].id == "0"
    abandoned.close()


def test_an_object_store(tmp_path):
    store, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(f"{folder}/tars/a.tar", pack(tmp_path / "a.tar", PAIRS).read_bytes())
    store.pipe({f"{folder}/files/{name}": data for name, data in PAIRS.items()})
    store.pipe(f"{folder}/m.csv", b"path,text\nfiles/0.wav,t\nfiles/1.wav,t\n")
    for source in ("tars", "tars/*.tar", "files", "m.csv"):
        records = read(f"{folder}/{source}")
        assert [(record.text, holds(record, noise(n, 0.02))) for n, record in enumerate(records)] == [("t", True)] * 2
    store.rm(folder, recursive=True)


@pytest.mark.parametrize("sharded", [False, True])
def test_nemo_tarred_sets(tmp_path, sharded):
    long, folder = noise(0, 1), tmp_path / "bucket1"
    pack(folder / "audio_0.tar", {"_d_a.wav": encoded(long), "dropped.wav": b"x", "_d_b.wav": encoded(noise(1))})
    pack(folder / "audio_1.tar", {"_d_c.wav": encoded(noise(2))})
    rows = [
        {"audio_filepath": "_d_c.wav", "text": "c", "duration": 0.1, "source_audio_offset": 9, "shard_id": 1},
        {"audio_filepath": "_d_b.wav", "text": "b", "duration": 0.05, "shard_id": 0},
        {"audio_filepath": "_d_a.wav", "text": "a0", "duration": 0.25, "shard_id": 0},
        {"audio_filepath": "_d_a-sub1.wav", "text": "a1", "offset": 0.5, "duration": 0.25, "shard_id": 0},
        {"audio_filepath": "dropped.wav", "_skipme": "noisy", "shard_id": 0},
        {"audio_filepath": "gone.wav", "shard_id": 1},
    ]
    manifest = put(folder / "tarred_audio_manifest.json", rows)
    for n in range(2) if sharded else ():
        put(folder / f"sharded_manifests/manifest_{n}.json", [row for row in rows if row["shard_id"] == n])
    *records, gone = read(tmp_path)
    assert [record.text for record in records] == ["a0", "a1", "b", "c"]
    assert all(map(holds, records, [long[:4000], long[8000:12000], noise(1), noise(2)]))
    assert "no member gone.wav" in gone.problem
    assert read(manifest) == read(folder / "audio__OP_0..1_CL_.tar") == [*records, gone]
    assert scanned(folder / "audio_0.tar")[1][1] == encoded(long)


def test_ways_to_name_tars(tmp_path, monkeypatch):
    tars = [str(put(tmp_path / f"s/a{n}.tar", b"")) for n in (8, 9, 10)]
    put(tmp_path / "s/data.list", f"a8.tar\r\n\r\n{tars[1]}\r\na10.tar")
    monkeypatch.chdir(tmp_path)
    patterns = ["s/a{8..10}.tar", "s/a[8..10].tar", "s/a8.tar::s/a{9,10}.tar", "s/*.tar", "s/*", "s", "s/data.list"]
    for source in [*patterns, tars, tmp_path / "s"]:
        assert urls_of(source) == tars
    assert urls_of("pipe:cat {08..09}.tar") == ["pipe:cat 08.tar", "pipe:cat 09.tar"]
    assert urls_of("http://[::1]/{0,1}.tar?k=v") == ["http://[::1]/0.tar?k=v", "http://[::1]/1.tar?k=v"]
    put(tmp_path / "p.list", "pipe:cat a.tar\n")
    put(tmp_path / "q.list", "{pipe:cat ,}a.tar\n")
    assert urls_of("p.list", allow_shell=True) == ["pipe:cat a.tar"]
    faults = {"p.list": "--allow-shell", "q.list": "--allow-shell", "s/a{7..8}.tar": "a7.tar does not exist"}
    for source, message in (faults | {"*.tar": "no file matches", ".": "no tars", "{0..9.tar": "braces"}).items():
        with pytest.raises(DataError, match=message):
            urls_of(source)


def test_a_real_wenet_shard(samples):
    first, second = read(samples / "shards")
    assert first.text == "广州市房地产中介协会分析"
    assert sound(second).original[1] == (samples / "speech/librispeech-1995-1837-0001.wav").read_bytes()
