"""`index` on corpora that are not tars: the same samples as `convert` gives, with no audio copied."""

import json
import os
import zipfile

import kaldiio
import lhotse
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from benchmarks.range_server import web_server
from support.formats import encoded, noise, pack, put
from support.processes import cli
from support.recordings import assert_same_samples, rows_where, segment_rows, shards_of, write_recording
from support.servers import Conditional
from support.sets import RATE, ids, lengths, loader, make_corpus, write_manifest

import streamload
from streamload import DataError, ShardSet

CLIPS = {f"u{number}": noise(number, 0.2 + number / 20) for number in range(6)}


def clips(folder, suffix="flac"):
    return {name: str(put(folder / f"{name}.{suffix}", samples)) for name, samples in CLIPS.items()}


def manifest_with_fields(folder):
    rows = []
    for name, path in clips(folder).items():
        np.save(folder / f"{name}.npy", np.arange(12.0).reshape(4, 3))
        clean = put(folder / f"{name}-clean.wav", -CLIPS[name])
        rows.append({"wav": path, "text": name, "clean": clean.name, "vector": f"{name}.npy", "codes": [len(rows), 7]})
    return put(folder / "m.jsonl", rows), {"fields": ["clean", "vector", "codes"]}


def numbers_alone(folder):
    return put(folder / "m.jsonl", [{"id": n, "codes": [n, 1]} for n in range(4)]), {"fields": ["codes"]}


def table(folder):
    lines = [f"{name}.wav,words,ann\n" for name in clips(folder, "wav")]
    return put(folder / "t.csv", "file,said,who\n" + "".join(lines)), {"text_column": "said", "speaker_column": "who"}


def audio_folder(folder):
    for name in clips(folder):
        put(folder / f"{name}.txt", f"text of {name}")
    return folder, {}


def segments(folder):
    rows = [row | {"clean": "r0.flac"} for row in segment_rows(folder, "wav")]
    write_recording(folder / "r0.flac", 6)
    return put(folder / "m.jsonl", rows), {"fields": ["clean"]}


def kaldi_arks(folder):
    audio = {name: (RATE, (samples[:, 0] * 32768).astype(np.int16)) for name, samples in CLIPS.items()}
    kaldiio.save_ark(str(folder / "wav.ark"), audio, str(folder / "wav.scp"))
    matrices = {name: np.full((len(samples) // 160, 3), 0.5, np.float32) for name, samples in CLIPS.items()}
    kaldiio.save_ark(str(folder / "feats.ark"), matrices, str(folder / "feats.scp"))
    return folder, {}


def lhotse_cuts(folder):
    recordings = [lhotse.Recording.from_file(path) for path in clips(folder).values()]
    lhotse.CutSet.from_cuts(r.to_cut().truncate(offset=0.05) for r in recordings).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz", {}


def lhotse_shar(folder):
    (folder / "shar").mkdir()
    lhotse.CutSet.from_file(lhotse_cuts(folder)[0]).to_shar(folder / "shar", {"recording": "flac"}, shard_size=4)
    return folder / "shar", {}


def speaker_turns(folder):
    write_recording(folder / "m.flac", 70)
    put(folder / "m.rttm", "SPEAKER m 1 20 30 <NA> <NA> ann <NA> <NA>\n")
    put(folder / "m.uem", "m 1 5 69\n")
    return folder, {}


def zip_ranges(folder):
    rows = []
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for name, samples in CLIPS.items():
            archive.writestr(name, data := encoded(samples, "FLAC"))
            rows.append({"id": name, "audio": f"a.zip:{archive.fp.tell() - len(data)}:{len(data)}"})
    return put(folder / "m.jsonl", rows), {}


def embedded():
    files = [{"bytes": encoded(samples), "path": name} for name, samples in CLIPS.items()]
    return pa.table({"audio": files + files[:1], "other": [file["bytes"] for file in files[-1:] + files]})


def parquet(folder):
    pq.write_table(embedded(), folder / "train-0.parquet", row_group_size=4)
    return folder / "train-*.parquet", {"fields": ["other,unaligned"]}


def arrow(folder):
    with pa.ipc.new_stream(folder / "a.arrow", embedded().schema) as writer:
        writer.write_table(embedded(), 4)
    return folder / "a.arrow", {"fields": ["other,unaligned"]}


def indexed_parquet(folder):
    source, options = parquet(folder)
    streamload.index(source, folder / "set", jobs=1, **options)
    return folder / "set", {}


def set_with_features(folder):
    streamload.convert(table(folder)[0], folder / "set", features="fbank", speaker_column="who", jobs=1)
    return folder / "set", {"group_by": "speaker"}


def tars_to_regroup(folder):
    members = {f"{name}.wav": encoded(samples) for name, samples in CLIPS.items()}
    members |= {f"{name}.json": json.dumps({"speaker": n % 2}).encode() for n, name in enumerate(CLIPS)}
    return pack(folder / "a.tar", dict(sorted(members.items()))), {"group_by": "speaker"}


def paths_in_dicts(folder):
    return [{"id": name, "audio": path, "codes": streamload.Array([1])} for name, path in clips(folder).items()], {}


WITH_COPIED_ARRAYS = [manifest_with_fields, numbers_alone, kaldi_arks, paths_in_dicts]
ALL_IN_PLACE = [table, audio_folder, segments, lhotse_cuts, lhotse_shar, speaker_turns, zip_ranges, parquet, arrow]
ALL_IN_PLACE += [indexed_parquet, set_with_features, tars_to_regroup]


@pytest.mark.filterwarnings("ignore:the corpus's stored features")
@pytest.mark.parametrize("make", WITH_COPIED_ARRAYS + ALL_IN_PLACE)
def test_an_indexed_corpus_gives_what_the_converted_one_does(tmp_path, make):
    (tmp_path / "corpus").mkdir()
    source, options = make(tmp_path / "corpus")
    assert "Of the first" in streamload.index(source, tmp_path / "indexed", dry_run=True, **options).preview
    assert not (tmp_path / "indexed").exists()
    indexed = streamload.index(source, tmp_path / "indexed", jobs=1, **options)
    converted = streamload.convert(source, tmp_path / "converted", jobs=1, **options)
    assert (indexed.samples, indexed.hours, indexed.fields) == (converted.samples, converted.hours, converted.fields)
    assert_same_samples(tmp_path / "indexed", tmp_path / "converted")
    assert streamload.verify(tmp_path / "indexed", decode=True, jobs=1) == []
    written = {path.suffix for path in (tmp_path / "indexed").glob("[!.]*")}
    assert written == {".idx", ".json"} | ({".arrays"} if make in WITH_COPIED_ARRAYS else set())
    assert not any(b"RIFF" in (data := path.read_bytes()) or b"fLaC" in data for path in tmp_path.glob("*/*.arrays"))
    assert streamload.index(source, tmp_path / "indexed", jobs=1, **options).reused == indexed.shards


@pytest.mark.parametrize(("suffix", "tolerance"), [("wav", 0), ("flac", 0), ("mp3", 1e-4), ("opus", 0.01)])
def test_remote_recordings_are_read_once_and_then_by_the_segment(tmp_path, suffix, tolerance):
    size = write_recording(tmp_path / f"r.{suffix}", 60 if tolerance else 30).stat().st_size
    rows = [{"id": str(at), "wav": f"r.{suffix}", "offset": at, "duration": 1} for at in (25, 0, 12)]
    streamload.convert(put(tmp_path / "m.jsonl", rows), tmp_path / "converted", jobs=1)
    with web_server(tmp_path) as server:
        streamload.index(f"{server.url}/m.jsonl", tmp_path / "indexed", jobs=1)
        assert size <= (while_indexing := server.sent) < size + 5000
        assert sorted(ids(loader(tmp_path / "indexed"))) == ["0", "12", "25"]
        assert server.sent - while_indexing < size * (0.9 if tolerance else 0.3)
        assert_same_samples(tmp_path / "indexed", tmp_path / "converted", tolerance)


def test_segments_are_neighbours_in_time_and_say_what_was_left_out(tmp_path):
    rows = [row | {"_skipme": row["id"] == "r1-02"} for row in segment_rows(tmp_path, recordings=8)]
    streamload.index(write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "set", shard_size=0.3, jobs=1)
    streamload.index(tmp_path / "set", tmp_path / "again", seed=1, jobs=1)
    for folder in (tmp_path / "set", tmp_path / "again"):
        names = [label.id for shard in shards_of(folder) for label in shard.labels()]
        recordings = list(dict.fromkeys(name[:2] for name in names))
        assert names == sorted(names, key=lambda name: (recordings.index(name[:2]), name)) != sorted(names)
        assert len(rows_where(folder, "same_recording")) == 47 - 8
        assert rows_where(folder, "after_left_out") == ["r1-03"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("kind", ["files", "tars"])
def test_parts_and_reruns_give_the_same_set_and_notice_a_change(tmp_path, kind):
    source, options = make_corpus(tmp_path / "corpus", lengths(30)), {"shard_size": 0.1, "jobs": 1}
    changed = tmp_path / "corpus/utt0003.wav"
    if kind == "tars":
        streamload.convert(source, tmp_path / "tars", **options)
        source, changed, options = tmp_path / "tars/*.tar", tmp_path / "tars/shard-000001.tar", {"jobs": 1}
    whole = streamload.index(source, tmp_path / "whole", **options | {"jobs": 2})
    streamload.index(source, tmp_path / "parts", part=(0, 2), **options)
    with pytest.raises(DataError, match="--part 1/2"):
        streamload.index(source, tmp_path / "parts", finish=True, **options)
    streamload.index(source, tmp_path / "parts", part=(1, 2), **options)
    streamload.index(source, tmp_path / "parts", finish=True, **options)
    ours, theirs = contents(tmp_path / "parts"), contents(tmp_path / "whole")
    assert ours.pop("manifest.json").replace(b"/parts", b"/whole") == theirs.pop("manifest.json") and ours == theirs

    (tmp_path / "whole/shard-000002.idx").unlink()
    assert streamload.index(source, tmp_path / "whole", **options).reused == whole.shards - 1
    os.utime(changed, (1, 1))
    with pytest.raises(DataError, match=r"have changed or gone.*--overwrite"):
        streamload.index(source, tmp_path / "whole", **options)
    streamload.index(source, tmp_path / "whole", overwrite=True, **options)
    assert streamload.index(source, tmp_path / "whole", **options).reused == whole.shards


def test_a_rerun_notices_a_remote_file_that_has_changed(tmp_path):
    class Tagged(Conditional):
        def send_file(self, file, fault=None, headers=None):
            super().send_file(file, fault, {"ETag": f'"{file.stat().st_mtime_ns}"'})

    put(tmp_path / "a.wav", noise(0))
    with web_server(tmp_path, handler=Tagged) as server:
        source = put(tmp_path / "m.jsonl", [{"id": "a", "wav": f"{server.url}/a.wav"}])
        streamload.index(source, tmp_path / "set", jobs=1)
        assert streamload.index(source, tmp_path / "set", jobs=1).reused == 1
        put(tmp_path / "a.wav", noise(1))
        with pytest.raises(DataError, match="have changed or gone"):
            streamload.index(source, tmp_path / "set", jobs=1)
        streamload.index(source, tmp_path / "set", overwrite=True, jobs=1)
        assert np.array_equal(ShardSet(tmp_path / "set")["a"]["audio"], noise(1)[:, 0])


def test_indexing_replaces_neither_converted_shards_nor_its_source(tmp_path):
    manifest = make_corpus(tmp_path / "corpus", lengths(3))
    streamload.convert(manifest, tmp_path / "converted", jobs=1)
    with pytest.raises(DataError, match="holds converted shards"):
        streamload.index(manifest, tmp_path / "converted", overwrite=True)
    streamload.index(manifest, tmp_path / "set", jobs=1)
    with pytest.raises(DataError, match="is the set being read"):
        streamload.index(tmp_path / "set", tmp_path / "set", group_by="speaker", overwrite=True)


def test_the_corpus_may_be_named_source_or_tars(tmp_path):
    manifest = make_corpus(tmp_path, lengths(2))
    assert streamload.index(source=manifest, out=tmp_path / "one", jobs=1).samples == 2
    assert streamload.index(tars=manifest, out=tmp_path / "other", jobs=1).samples == 2
    for arguments in ({"source": manifest}, {"out": tmp_path}, {"tars": manifest, "source": manifest, "out": tmp_path}):
        with pytest.raises(TypeError, match=r"index\(source, out\)"):
            streamload.index(**arguments)


def test_tars_may_come_from_any_iterable(tmp_path):
    streamload.convert(make_corpus(tmp_path / "corpus", lengths(8)), tmp_path / "tars", shard_size=0.05, jobs=1)
    tars = list(tmp_path.glob("tars/*.tar"))
    for number, source in enumerate([tmp_path.glob("tars/*.tar"), set(map(str, tars))]):
        summary = streamload.index(source, tmp_path / f"set{number}", jobs=1)
        assert (summary.samples, summary.shards) == (8, len(tars))


def test_converting_a_set_whose_corpus_has_moved_gives_advice_that_works(tmp_path):
    streamload.index(make_corpus(tmp_path / "old", lengths(2)), tmp_path / "set", jobs=1)
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(DataError, match=r'does not exist.*"moved"'):
        streamload.convert(tmp_path / "set", tmp_path / "tars", jobs=1)
    manifest, moved = tmp_path / "set/manifest.json", {str(tmp_path / "old"): str(tmp_path / "new")}
    manifest.write_text(manifest.read_text().replace('"moved":{}', f'"moved":{json.dumps(moved)}'))
    assert streamload.convert(tmp_path / "set", tmp_path / "tars", jobs=1).samples == 2


def test_overwriting_takes_in_a_change_that_kept_the_size_and_time(tmp_path):
    file = put(tmp_path / "corpus/a.wav", noise(0))
    streamload.index(file.parent, tmp_path / "set", jobs=1)
    before = file.stat()
    os.utime(put(file, noise(1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    streamload.index(file.parent, tmp_path / "set", overwrite=True, jobs=1)
    assert np.array_equal(ShardSet(tmp_path / "set")["a"]["audio"], noise(1)[:, 0])


def test_a_set_neither_hides_a_corpus_nor_replaces_its_files(tmp_path):
    manifest = make_corpus(tmp_path, lengths(2))
    with pytest.raises(DataError, match="would hide the corpus"):
        streamload.index(tmp_path, tmp_path, jobs=1)
    (tmp_path / "skipped.jsonl").write_text("the team's own")
    with pytest.raises(DataError, match=r"skipped\.jsonl would be replaced"):
        streamload.index(manifest, tmp_path, overwrite=True, jobs=1)
    assert (tmp_path / "skipped.jsonl").read_text() == "the team's own"
    assert streamload.index(manifest, tmp_path / "index", jobs=1).samples == 2


@pytest.mark.parametrize("way_back", ["index", "merge"])
def test_a_derived_set_written_over_its_parent_keeps_the_arrays_there(tmp_path, way_back):
    paths, out = clips(tmp_path), tmp_path / "set"
    rows = [{"id": name, "wav": path, "codes": [1, int(name[1])]} for name, path in paths.items()]
    manifest = put(tmp_path / "m.jsonl", rows)
    streamload.index(manifest, out, fields=["codes"], jobs=1)
    parts = list(streamload.split(out, tmp_path / "parts", by="id").values())
    if way_back == "merge":
        streamload.merge(parts, out, overwrite=True)
    else:
        streamload.index(parts[3], out, overwrite=True, jobs=1)
    assert ShardSet(out)["u3"]["codes"].tolist() == [1, 3]
    streamload.index(manifest, out, overwrite=True, jobs=1)
    assert not list(out.glob("*.arrays"))


def test_a_shard_set_brings_its_storage_options_to_convert_and_index(tmp_path):
    put(tmp_path / "a.wav", noise(0))
    options = {"headers": {"X-Token": "t"}}
    with web_server(tmp_path) as server:
        manifest = put(tmp_path / "m.jsonl", [{"id": "a", "wav": f"{server.url}/a.wav"}])
        streamload.index(manifest, tmp_path / "set", storage_options=options, jobs=1)
        for write in (streamload.convert, streamload.index):
            assert write(ShardSet(tmp_path / "set", storage_options=options), tmp_path / write.__name__, jobs=1).samples
        assert {headers["X-Token"] for headers in server.headers} == {"t"}


def test_braces_may_name_a_single_parquet_file(tmp_path):
    pq.write_table(pa.table({"id": ["a"], "audio": [encoded(noise(0))]}), tmp_path / "train-0.parquet")
    assert streamload.index(tmp_path / "train-{0..0}.parquet", tmp_path / "set", jobs=1).samples == 1


def test_the_command_takes_the_options_of_convert(tmp_path):
    source, _ = table(tmp_path)
    assert "text from 'said'" in cli("index", source, "--dry-run", "--text-column", "said").stdout
    flags = "--text-column", "said", "--speaker-column", "who", "--group-by", "speaker", "--jobs", "1"
    assert "6 samples" in cli("index", source, tmp_path / "set", *flags).stdout
    assert {sample["meta"]["speaker"] for sample in ShardSet(tmp_path / "set")} == {"ann"}


def test_nemo_rows_that_share_a_member_say_what_was_left_out(tmp_path):
    tar = pack(tmp_path / "audio_0.tar", {"a.wav": encoded(noise(0, 4))})
    names = ["a.wav", "a-sub1.wav", "a-sub2.wav", "a-sub3.wav"]
    rows = [{"audio_filepath": name, "offset": at, "duration": 0.5, "text": "a"} for at, name in enumerate(names)]
    put(tmp_path / "tarred_audio_manifest.json", [row | {"shard_id": 0, "_skipme": row is rows[1]} for row in rows])
    streamload.index(tar, tmp_path / "indexed", jobs=1)
    streamload.convert(tar, tmp_path / "whole", whole_recordings=True, jobs=1)
    for name in ("indexed", "whole"):
        (marked,) = rows_where(tmp_path / name, "after_left_out")
        assert marked.startswith("a-sub2")
