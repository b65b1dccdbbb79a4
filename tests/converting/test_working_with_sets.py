"""ShardSet, merge, add_fields and export, and sets that pass through every command."""

import json
import os
import resource
import shutil
import subprocess
import sys
import threading
from signal import SIGKILL

import numpy as np
import pytest
import soundfile
from support.processes import cli
from support.sets import RATE, ids, lengths, loader, make_corpus, make_shards, signal

import streamload
from streamload import Array, Audio, DataError, ShardSet
from streamload.cli import main


def contents(location):
    shards = ShardSet(location)
    return {sample["id"]: shards[sample["id"]] for sample in shards}


def assert_same(location, wanted):
    got = contents(location)
    assert got.keys() == wanted.keys() and streamload.verify(location, decode=True, jobs=1) == []
    for id, sample in wanted.items():
        assert got[id].keys() == sample.keys()
        for key, value in sample.items():
            if isinstance(value, np.ndarray):
                assert value.dtype == got[id][key].dtype and np.array_equal(value, got[id][key]), (id, key)
            else:
                assert got[id][key] == (pytest.approx(value, abs=0.011) if key == "duration" else value), (id, key)


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as done:
        main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    return err if done.value.code else out


def test_a_shard_set_reads_without_torch(shards):
    opened = ShardSet(shards / "manifest.json")
    assert len(opened) == 200 and list(opened.fields) == ["audio"] and "utt0007" in opened and "x" not in opened
    assert sorted(sample["id"] for sample in opened) == [f"utt{n:04d}" for n in range(200)]
    sample = opened["utt0007"]
    assert sample["sample_rate"] == RATE and np.array_equal(sample["audio"], signal("utt0007", lengths(200)[7]))
    with pytest.raises(KeyError, match="no sample 'x'"):
        opened["x"]
    code = f"import streamload, sys; streamload.ShardSet({str(shards)!r})['utt0007']; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_later_look_up_needs_only_its_own_index(shards, tmp_path):
    opened = ShardSet(copy := shutil.copytree(shards, tmp_path / "copy"))
    first, second = (sample["id"] for sample in list(opened)[:2])
    opened[first]
    for index in sorted(copy.glob("*.idx"))[1:]:
        index.unlink()
    assert opened[second]["id"] == second


def random_set(seed, out):
    """Fields, features and turns in some combination."""
    rng = np.random.default_rng(seed)

    def sample(n):
        seconds, channels = rng.integers(2, 6) / 5, 1 if seed % 2 else rng.integers(1, 3)
        sound = np.stack([signal(f"{seed}.{n}.{c}", seconds) for c in range(channels)])
        optional = {
            "clean": Audio(sound[0] / 2 // 2**-15 * 2**-15, rate=RATE),
            "prompt": Audio(signal("p", 0.3, 8000), rate=8000, aligned=False),
            "codes": Array(rng.integers(0, 999, (round(seconds * 25), 2)), rate=25),
            "voice": Array(rng.random(4).astype(np.float16)),
            "turns": [(0.0, 0.1, "ann")],
            "lang": "é",
            "nested": {"start": [1, None]},
        }
        kept = {key: value for key, value in optional.items() if rng.random() < 0.6}
        return {"id": f"{seed}/a.{n}", "text": f"0 16000 text {n}", "audio": Audio(sound, rate=RATE), **kept}

    options = [{}, {"features": "fbank"}, {}, {"features": "fbank", "feature_codec": "float16", "audio": "none"}]
    streamload.convert(map(sample, range(12)), out, shard_size=0.15, jobs=1, **options[seed % 4])


def meeting(out):
    folder = out.parent / "meeting"
    folder.mkdir()
    soundfile.write(folder / "m.wav", signal("m", 100, 8000), 8000)
    (folder / "m.rttm").write_text("".join(f"SPEAKER m 1 {at} 20 <NA> <NA> s{at} <NA> <NA>\n" for at in (8, 25, 70)))
    (folder / "m.uem").write_text("m 1 5 95\n")
    streamload.convert(folder, out, jobs=1)


STEPS = {
    "convert": lambda source, tars, out: streamload.convert(source, out, seed=1, shard_size=0.2, jobs=1),
    "convert tars": lambda source, tars, out: streamload.convert(tars, out, jobs=1),
    "index": lambda source, tars, out: streamload.index(tars, out, jobs=1),
    "relabel": lambda source, tars, out: streamload.relabel(source, out, lambda sample: sample),
    "merge": lambda source, tars, out: streamload.merge([source], out),
}


@pytest.mark.parametrize("seed", range(6))
def test_any_set_survives_every_command(tmp_path, seed):
    source = tmp_path / "first"
    random_set(seed, source) if seed < 4 else meeting(source)
    wanted, tars = contents(source), sorted(source.glob("*.tar"))

    def chunks(location):
        batches = loader(location, chunks=streamload.Chunks(7), shuffle=False, max_duration=70)
        return sorted((id, turns) for batch in batches for id, turns in zip(batch["id"], batch["turns"]))

    for step in np.random.default_rng(seed).permutation(list(STEPS)):
        STEPS[step](source, tars, tmp_path / step)
        source = tmp_path / step
        tars = sorted(source.glob("*.tar")) or tars
        assert_same(source, wanted)
        assert seed < 4 or chunks(source) == chunks(tmp_path / "first")


def test_tars_without_an_index_keep_their_turns(tmp_path):
    meeting(tmp_path / "set")
    indexed, streamed = (
        {
            id: (meta, turns)
            for b in loader(source, max_duration=99)
            for id, meta, turns in zip(b["id"], b["meta"], b["turns"])
        }
        for source in (tmp_path / "set", tmp_path / "set/shard-000000.tar")
    )
    assert len(indexed) == 3 and streamed.keys() == indexed.keys()
    for id, (meta, turns) in indexed.items():
        assert streamed[id] == (meta, turns)


def test_a_relabelled_set_converts_with_its_new_labels(shards, tmp_path):
    streamload.relabel(shards, tmp_path / "new", lambda s: {"text": "new"} if s["id"] < "utt0003" else None)
    streamload.convert(tmp_path / "new", tmp_path / "out")
    assert [sample["text"] for sample in ShardSet(tmp_path / "out")] == ["new"] * 3
    with pytest.raises(DataError, match="199 samples the id of another"):
        streamload.relabel(shards, tmp_path / "same", lambda s: {"id": "x"})


@pytest.mark.parametrize("options", [{}, {"features": "fbank", "audio": "none"}])
def test_a_set_is_never_converted_over_itself(tmp_path, options):
    own = make_shards(tmp_path, lengths(3), **options)
    with pytest.raises(DataError, match="both read and replaced"):
        streamload.convert(own, own, overwrite=True)
    assert streamload.verify(own, jobs=1) == []


def test_merge_joins_without_writing_audio(shards, tmp_path, capsys):
    more = make_shards(tmp_path, lengths(3), "new")
    assert "203 samples" in run(capsys, "merge", shards, more, tmp_path / "all")
    assert not list((tmp_path / "all").glob("*.tar"))
    assert sorted(ids(loader(tmp_path / "all", 2))) == sorted([*contents(shards), *contents(more)])
    with pytest.raises(DataError, match=r"the id 'new000.' is in both"):
        streamload.merge([tmp_path / "all", more], tmp_path / "twice")
    streamload.convert(make_corpus(tmp_path / "f", [1], "f"), tmp_path / "fbank", features="fbank")
    with pytest.raises(DataError, match="do not store audio and features alike"):
        streamload.merge([more, tmp_path / "fbank"], tmp_path / "unlike")


def halves(batch):
    clips = [audio[:length] for audio, length in zip(batch["audio"], batch["audio_lens"])]
    return {
        "frames": [Array(clip[::160], rate=100) for clip in clips],
        "echo": [Audio(clip, rate=RATE) for clip in clips],
        "text": [id.upper() for id in batch["id"]],
        "size": batch["audio_lens"],
    }


def assert_halves(location, count):
    batches = list(loader(location))
    assert len(set(ids(batches))) == count and streamload.verify(location, decode=True, jobs=1) == []
    for batch in batches:
        assert batch["text"] == [id.upper() for id in batch["id"]] and batch["echo"].equal(batch["audio"])
        assert batch["frames"].equal(batch["audio"][:, ::160])
        assert [meta["size"] for meta in batch["meta"]] == batch["audio_lens"].tolist()


def test_add_fields_writes_beside_the_old_tars(shards, tmp_path):
    summary = streamload.add_fields(shards, tmp_path / "a", halves, max_duration=3)
    assert summary.fields == {"echo": 200, "frames": 200} and not list((tmp_path / "a").glob("shard*.tar"))
    assert_halves(tmp_path / "a", 200)
    streamload.add_fields(
        tmp_path / "a", tmp_path / "b", lambda b: [{"n": Array([n])} for n in b["frames_lens"].tolist()], load="frames"
    )
    wanted = contents(tmp_path / "b")
    assert all(sample["n"].tolist() == [len(sample["frames"])] for sample in wanted.values())
    for step in ("convert", "relabel", "merge"):
        STEPS[step](tmp_path / "b", None, tmp_path / step)
        assert_same(tmp_path / step, wanted)
    with (tmp_path / "a/added-000000.tar").open("r+b") as tar:
        tar.seek(600)
        tar.write(b"damage")
    (fault,) = streamload.verify(tmp_path / "b", jobs=1)
    assert "added-000000.tar, sample" in fault


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda batch: {"text": ["a"]}, "one entry for each sample"),
        (lambda batch: {"codes": batch["audio"]}, r"a field is an Array\("),
        (lambda batch: {"codes": [Array(row, rate=5) for row in batch["audio"]]}, "must agree"),
        (lambda batch: {"audio": [Audio(row, rate=RATE) for row in batch["audio"]]}, "'audio' is taken"),
        (lambda batch: {"id": batch["id"][::-1]}, "keep the batch's order"),
    ],
)
def test_add_fields_checks_what_it_is_given(shards, tmp_path, compute, message):
    with pytest.raises(DataError, match=message):
        streamload.add_fields(shards, tmp_path / "out", compute)
    assert not (tmp_path / "out/manifest.json").exists()


def test_add_fields_runs_in_parts_and_resumes_after_a_kill(shards, tmp_path):
    out = tmp_path / "out"

    def dying(batch):
        if (out / ".shard-000000.receipt").exists():
            os.kill(os.getpid(), SIGKILL)
        return halves(batch)

    if not (child := os.fork()):
        try:
            streamload.add_fields(shards, out, dying, part=(0, 2))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == SIGKILL
    streamload.add_fields(shards, out, halves, part=(1, 2))
    with pytest.raises(DataError, match="cannot be finished"):
        streamload.add_fields(shards, out, None, finish=True)
    assert streamload.add_fields(shards, out, halves, part=(0, 2)).reused == 1
    streamload.add_fields(shards, out, None, finish=True)
    assert_halves(out, 200)
    with pytest.raises(DataError, match="overwrite"):
        streamload.add_fields(shards, out, halves)


def test_derived_sets_move_alone_or_with_their_parent(tmp_path):
    parent = make_shards(tmp_path / "old", lengths(4))
    streamload.add_fields(parent, tmp_path / "old/added", halves)
    streamload.relabel(tmp_path / "old/added", tmp_path / "old/deep/fixed", lambda sample: sample)
    streamload.merge([tmp_path / "old/deep/fixed"], tmp_path / "old/merged")
    streamload.index(parent, tmp_path / "old/indexed", jobs=1)
    assert_halves(shutil.copytree(tmp_path / "old/merged", tmp_path / "alone"), 4)
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "link").symlink_to(tmp_path / "new/deep/fixed")
    for name in ("new/added", "new/deep/fixed", "new/merged", "link"):
        assert_halves(tmp_path / name, 4)
    assert len(ids(loader(tmp_path / "new/indexed"))) == 4


def test_a_second_run_into_one_folder_is_refused(tmp_path):
    has_begun, may_end = threading.Event(), threading.Event()

    def slowly():
        has_begun.set()
        may_end.wait(60)
        yield {"id": "first", "text": "a"}

    first = threading.Thread(target=streamload.convert, args=(slowly(), tmp_path / "out"))
    first.start()
    assert has_begun.wait(60)
    try:
        with pytest.raises(DataError, match="another run is writing to"):
            streamload.convert([{"id": "second", "text": "b"}], tmp_path / "out", overwrite=True)
    finally:
        may_end.set()
        first.join(60)
    assert list(contents(tmp_path / "out")) == ["first"]


def test_a_write_that_finds_no_room_names_its_file(tmp_path):

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = cli("convert", make_corpus(tmp_path, [5]), tmp_path / "out", preexec_fn=limit)
    assert done.returncode == 1 and "make room" in done.stderr and "out/shard-000000.tar" in done.stderr


def test_export_writes_names_that_commands_and_convert_can_use(tmp_path, capsys):
    sound, other = signal("a", 0.1, RATE), signal("b", 0.2, RATE)
    sample = {"id": "-rf", "audio": Audio(sound, rate=RATE), "audio_filepath": Audio(other, rate=RATE, aligned=False)}
    streamload.convert([sample], tmp_path / "set", jobs=1)
    run(capsys, "export", tmp_path / "set", tmp_path / "files")
    assert not any(name.startswith("-") for name in os.listdir(tmp_path / "files"))
    fields = ["other=field_audio_filepath,unaligned"]
    streamload.convert(tmp_path / "files/manifest.jsonl", tmp_path / "again", fields=fields, jobs=1)
    again = ShardSet(tmp_path / "again")["-rf"]
    assert (len(again["audio"]), len(again["other"])) == (len(sound), len(other))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("text", 'utt0000 he said "no", twice\n'),
        ("a.tsv", 'utt0000\t"he said ""no"", twice"\t\n\t\t\n'),
        ("a.tsv", 'utt0000\t" he said ""no"", twice "\n'),
        ("a.tsv", 'Corrections\nNote\tID\tText\nchecked\tutt0000\the said "no", twice\n'),
        ("a.csv", 'id,text\nutt0000,"he said ""no"", twice"\n'),
        ("a.csv", 'text,id\nsome words,a\nmore words,b\n"he said ""no"", twice",utt0000\n'),
        ("a.csv", '"utt0000";"he said ""no"", twice"\n'),
        ("a.csv", 'id,text\nutt0001,a\ttab\nutt0000,"he said ""no"", twice"\n'),
        ("a.csv", 'utt0001,a\ttab\nutt0000,"he said ""no"", twice"\n'),
        ("a.tsv", 'a,1\t\na,2\tb\nutt0000\the said "no", twice\n'),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Note goes unused")
def test_corrections_as_people_save_them(shards, tmp_path, capsys, name, content):
    (tmp_path / name).write_text(content)
    run(capsys, "relabel", shards, tmp_path / "out", "--text", tmp_path / name)
    assert ShardSet(tmp_path / "out")["utt0000"]["text"] == 'he said "no", twice'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no transcripts"),
        ("utt0000 a\nutt0000 b\n", ":2: the id 'utt0000' is listed twice"),
        ("id,text,\nutt0000\n", ":2: the row has 1 of 3 columns"),
        ("utt0000\ta\tchecked\n", ":1: there are more than 2 columns"),
        ('utt0000\t"two\nlines"\n', ":2: a quoted text runs over several lines"),
    ],
)
def test_corrections_that_are_unclear(shards, tmp_path, capsys, content, message):
    (tmp_path / "text").write_text(content)
    assert message in run(capsys, "relabel", shards, tmp_path / "out", "--text", tmp_path / "text")
    assert not (tmp_path / "out").exists()


def test_labels_hours_and_files_from_the_command_line(tmp_path, capsys):
    rows = [
        {
            "id": f"a/{n}",
            "text": "é\u2028",
            "lang": lang,
            "audio": Audio(signal("a", n + 1), rate=RATE),
            "codes": Array([n]),
        }
        for n, lang in enumerate(["en", "de", "en"])
    ]
    streamload.convert(rows, shards := tmp_path / "set")
    assert list(map(json.loads, run(capsys, "labels", shards).splitlines())) == list(ShardSet(shards))
    groups = json.loads(run(capsys, "inspect", shards / "manifest.json", "--by", "lang", "--json"))
    assert groups == {"en": {"samples": 2, "hours": 4 / 3600}, "de": {"samples": 1, "hours": 2 / 3600}}
    assert "choose from id, lang" in run(capsys, "inspect", shards, "--by", "lng")
    run(capsys, "inspect", shards, "--id", "a/1", "--save-audio", tmp_path / "x.flac")
    assert soundfile.info(tmp_path / "x.flac").format == "FLAC"
    assert np.array_equal(soundfile.read(tmp_path / "x.flac")[0], signal("a", 2))
    run(capsys, "export", shards, tmp_path / "files")
    streamload.convert(tmp_path / "files/manifest.jsonl", tmp_path / "again", fields=["codes"])
    assert_same(tmp_path / "again", contents(shards))
    assert run(capsys, "export", shards, tmp_path / "one", "--id", "a/2").startswith("1 samples")


def test_a_list_of_tars_works_wherever_tars_do(shards, tmp_path, capsys):
    tars = sorted(shards.glob("*.tar"))
    (tmp_path / "tars.txt").write_text("".join(f"{tar}\n" for tar in tars))
    assert len(ids(loader(tmp_path / "tars.txt"))) == 200
    for command in ("convert", "index"):
        for n, source in enumerate((tars, [tmp_path / "tars.txt"])):
            assert "200 samples" in run(capsys, command, *source, tmp_path / f"{command}{n}", "--jobs", 1)
    assert "Format        tar" in run(capsys, "convert", *tars, "--dry-run")


def test_the_command_speaks_of_flags(shards, tmp_path, capsys):
    assert run(capsys, "--version").startswith("streamload 0.")
    assert "--dry-run" in run(capsys, "convert", "-h")
    assert "error: --sample-rate is in Hz" in run(capsys, "convert", shards, tmp_path / "out", "--sample-rate", 16)
    streamload.merge([shards, make_shards(tmp_path, [1], "low", rate=8000)], tmp_path / "both")
    assert "pass --sample-rate to resample" in run(capsys, "bench", tmp_path / "both")


def test_odd_labels_print_on_any_terminal(tmp_path, capsys):
    sound = streamload.Audio(np.zeros(800, np.float32), rate=8000)
    rows = [{"id": who[0], "text": "你好", "speaker": who, "audio": sound} for who in ("x" * 5000, "b")]
    streamload.convert(rows, tmp_path / "set", jobs=1)
    assert min(map(len, run(capsys, "inspect", tmp_path / "set", "--by", "speaker").splitlines())) < 80
    command = [sys.executable, "-m", "streamload", "labels", tmp_path / "set"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, timeout=60)
    assert [json.loads(line)["text"] for line in printed.splitlines()] == ["你好"] * 2
