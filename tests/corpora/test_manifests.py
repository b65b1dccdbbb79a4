import gzip
import json
import os
import shutil

import msgspec
import pytest
from support.formats import holds, noise, put, read

from streamload.errors import DataError
from streamload.limits import MAX_LINE_BYTES

TEXTS = ["één, twee", 'she said "no"']
CLEAN = {
    "m.jsonl": "".join(
        json.dumps({"wav": f"{n}.wav", "txt": t}, ensure_ascii=False) + "\n" for n, t in enumerate(TEXTS)
    ),
    "m.csv": 'path,text\n0.wav,"één, twee"\n1.wav,"she said ""no"""\n',
    "m.tsv": 'path\ttext\n0.wav\téén, twee\n1.wav\tshe said "no"\n',
}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-bare": lambda text: text.encode("utf-16-be"),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no-last-newline": lambda text: text.rstrip("\n").encode(),
    "comment": lambda text: f"# exported\n{text}".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def corpus(tmp_path):
    for n in range(2):
        put(tmp_path / "corpus" / f"{n}.wav", noise(n))
    return tmp_path / "corpus"


def assert_clean(records):
    assert [(record.id, record.text) for record in records] == [("0.wav", TEXTS[0]), ("1.wav", TEXTS[1])]
    assert all(holds(record, noise(n)) for n, record in enumerate(records))


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("form", SAVED_AS)
def test_manifests_read_the_same_however_they_were_saved(corpus, name, form):
    assert_clean(read(put(corpus / name, SAVED_AS[form](CLEAN[name]))))


@pytest.mark.parametrize(
    "table",
    [
        'Audio list, March\n\nPath;Text\n0.wav;één, twee\n;\n1.wav;"she said ""no"""\n',
        'sep=;\n"File Name";"TRANSCRIPT";\n"0.wav";"één, twee";\n"1.wav";"she said ""no""";\n',
        ', path , text\n0, ./0.wav , "één, twee"\n, path , text\n1, .\\1.wav,she said "no"\n',
        'text|wav\néén, twee|0.wav\n"she said ""no"""|1.wav\n',
    ],
)
def test_tables_from_spreadsheets(corpus, table):
    assert_clean(read(put(corpus / "m.csv", table)))


def test_a_folder_stands_for_its_only_manifest(corpus):
    put(corpus / "info.json", '{\n"licence": "none"\n}')
    put(corpus / "m.csv", CLEAN["m.csv"])
    assert_clean(read(corpus))
    put(corpus / "m.jsonl", CLEAN["m.jsonl"])
    with pytest.raises(DataError, match="several manifests"):
        read(corpus)


def test_nemo_and_wenet_segments(tmp_path):
    put(tmp_path / "a.wav", long := noise(0, 2))
    rows = [
        {"audio_filepath": "a.wav", "duration": 0.3, "text": "whole", "speaker_id": 7, "snr": float("nan")},
        {"audio_filepath": "a.wav", "offset": "0.5", "duration": "0.25", "text": 12},
        {"key": "u", "wav": "a.wav", "txt": "wenet", "start": 1, "end": 1.5},
        {"id": 5, "audio_filepath": "a.wav", "offset": 1.5, "text": None},
        {"audio_filepath": "a.wav", "_skipme": 1},
    ]
    records = read(put(tmp_path / "m.json", rows))
    assert [(r.id, r.text) for r in records] == [
        ("a.wav", "whole"),
        ("a.wav@0.5-0.75", "12"),
        ("u", "wenet"),
        ("5", ""),
    ]
    for record, part in zip(records, [long, long[8000:12000], long[16000:24000], long[24000:]]):
        assert holds(record, part)
    assert records[0].stated_duration == 0.3
    assert records[0].meta == {"speaker_id": 7, "speaker": 7, "snr": None}


def test_a_faulty_row_spoils_only_itself(corpus):
    rows = [
        '{"wav": "0.wav", "txt": "cut',
        '{"txt": "x"}',
        '{"wav": ""}',
        '{"wav": "0.wav", "txt": "", "start": 2, "end": 1}',
        '{"wav": "0.wav", "txt": "", "offset": "1,250"}',
        '{"wav": "0.wav", "txt": "", "start": "", "end": 1}',
        '{"wav": "0.wav"}',
        '{"wav": "0.wav", "txt": "\\ud800"}',
        "[" * 100_000,
        '{"wav": "1.wav", "txt": ""}',
    ]
    records = read(put(corpus / "m.jsonl", "\n".join(rows)))
    causes = ["not valid JSON", "--audio-column", "audio path", "from 2 s to 1 s", "thousands"]
    causes += ["not a number", "this one has none", "JSON", "JSON"]
    for number, (record, cause) in enumerate(zip(records, causes), 1):
        assert cause in record.problem and record.where.endswith(f"m.jsonl:{number}")
    assert holds(records[-1], noise(1))
    msgspec.json.encode(records)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.jsonl", '{"wav": "a"}\n{"txt": "é"}'.encode("cp1252"), r"m.jsonl:2: this is not UTF-8"),
        ("m.json", '[\n{"wav": "a"},\n{"wav"', "not valid JSON"),
        ("m.jsonl", "\n", "empty"),
        ("m.jsonl.gz", gzip.compress(b'{"wav": "a"}\n' * 99, mtime=0)[:-9], "cut or damaged"),
        ("m.csv", "clip,words\na.wav,b\n", "--audio-column"),
        ("m.csv", "path,text\n", "no samples"),
        ("m.csv", "path,text,text\na,b,c\n", "two columns"),
        ("m.csv", 'path,text\na.wav,"open\nb.wav,b\n', r"m.csv:2: the quotes"),
        ("m.bin", "hello", "--format"),
    ],
)
def test_faults_of_a_whole_file(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(put(tmp_path / name, content))


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(DataError, match="longer than the limit"):
        read(put(tmp_path / "m.jsonl.gz", gzip.compress(b"x" * (2 * MAX_LINE_BYTES), 1)))


def test_named_columns_and_decimal_commas(corpus):
    table = put(corpus / "m.csv", "Nr;clip;words;start;end;room\n7;0.wav;hi;0,025;0,05;A\n8;0.wav;a;b;0;1;A\n")
    good, bad = read(table, audio_column="clip", text_column="words", id_column="nr")
    assert (good.id, good.text, good.meta) == ("7", "hi", {"room": "A"})
    assert holds(good, noise(0)[400:800])
    assert "7 fields where 6" in bad.problem
    with pytest.raises(DataError, match="no field 'said'"):
        read(table, audio_column="clip", text_column="said")


def test_relative_paths_may_start_at_the_working_directory(corpus, tmp_path, monkeypatch):
    manifest = put(tmp_path / "lists/m.csv", CLEAN["m.csv"])
    assert_clean(read(manifest, audio_root=str(corpus)))
    monkeypatch.chdir(corpus)
    assert_clean(read(manifest))


@pytest.mark.parametrize("moved", [False, True])
def test_paths_that_could_start_at_two_places_are_refused(corpus, tmp_path, monkeypatch, moved):
    manifest = put(corpus / "m.jsonl", CLEAN["m.jsonl"])
    monkeypatch.chdir(put(tmp_path / "other/1.wav", noise(9)).parent)
    if moved:
        os.remove(corpus / "1.wav")
    with pytest.raises(DataError, match=r"m.jsonl:2: .*--audio-root"):
        read(manifest)


def test_later_rows_cost_no_look_at_the_disk(corpus, monkeypatch):
    manifest, looks, stat = put(corpus / "m.jsonl", CLEAN["m.jsonl"] * 3000), [], os.stat
    monkeypatch.setattr(os, "stat", lambda *args, **options: looks.append(1) or stat(*args, **options))
    assert len(read(manifest)) == 6000
    assert len(looks) < 1000


def test_ids_do_not_depend_on_where_the_corpus_lies(corpus, tmp_path):
    for folder in (corpus, shutil.copytree(corpus, tmp_path / "deep/er")):
        manifest = put(folder / "lists/m.jsonl", [{"wav": str(folder / name)} for name in ("0.wav", "lists/0.wav")])
        assert [record.id for record in read(manifest)] == ["../0.wav", "0.wav"]


def test_common_voice(tmp_path):
    header = "client_id\tpath\tsentence\tage\n"
    table = put(tmp_path / "train.tsv", f'{header}c1\tcv_1.mp3\t"Open quote\tteens\nc2\tcv_2.mp3\t"Quoted."\n')
    put(tmp_path / "clips/cv_1.mp3", b"")
    first, second = read(table)
    assert (first.id, first.text, first.meta["speaker"], first.meta["age"]) == ("cv_1", '"Open quote', "c1", "teens")
    assert (second.text, second.audio[0].path) == ('"Quoted."', str(tmp_path / "clips/cv_2.mp3"))
    with pytest.raises(DataError, match=r"train\.tsv"):
        read(tmp_path)


def test_ljspeech(tmp_path):
    put(tmp_path / "wavs/LJ001-0001.wav", noise(1))
    put(tmp_path / "metadata.csv", 'LJ001-0001|"In 1455, audio|"In fourteen fifty-five, audio\n')
    (record,) = read(tmp_path)
    assert (record.id, record.text) == ("LJ001-0001", '"In 1455, audio')
    assert holds(record, noise(1))
    assert read(tmp_path, text_column="normalized_text")[0].text == '"In fourteen fifty-five, audio'


@pytest.mark.parametrize(
    "table",
    ["Title\n\nID|Text\na|x, y|z|\n", 'sep=|\n"a"|"x, y"|"z"\n', "a\tx, y\tz\n", "a;x, y;z\n", 'a,"x, y",z\n'],
)
def test_ljspeech_from_a_spreadsheet(tmp_path, table):
    put(tmp_path / "wavs/a.wav", noise(1))
    (record,) = read(put(tmp_path / "metadata.csv", table))
    assert (record.id, record.text, record.meta) == ("a", "x, y", {"normalized_text": "z"})


def test_quoted_tabs_and_line_breaks_in_a_tsv(tmp_path):
    tab, broken, _ = read(put(tmp_path / "m.tsv", 'path\ttext\tage\na.wav\t"x\ty"\t1\nb.wav\t"x\ny"\t2\n'))
    assert tab.text == "x\ty" and "line break" in broken.problem


def test_librispeech(tmp_path):
    for n in range(2):
        put(tmp_path / f"dev/19/198/19-198-000{n}.flac", noise(n))
    put(tmp_path / "dev/19/198/19-198.trans.txt", "19-198-0001 B B\n19-198-0000 A\n19-198-0002 LOST\n")
    lost, *records = read(tmp_path)
    assert [(r.id, r.text, r.meta["speaker"]) for r in records] == [
        ("19-198-0000", "A", "19"),
        ("19-198-0001", "B B", "19"),
    ]
    assert all(holds(record, noise(n)) for n, record in enumerate(records))
    assert lost.where.endswith("trans.txt:3") and "no audio" in lost.problem


def test_transcripts_beside_the_audio(tmp_path):
    for n, name in enumerate(["a/x.WAV", "b/x.wav", "b/x.flac", "c/y_sp0.9.wav", "c/._y.wav"]):
        put(tmp_path / name, noise(n))
    (tmp_path / "c/loop").symlink_to(tmp_path)
    assert [(r.id, r.problem) for r in read(tmp_path)] == [
        (id, None) for id in ("a/x", "b/x.flac", "b/x.wav", "c/y_sp0.9")
    ]
    put(tmp_path / "a/x.TXT", "één\r\ntwee\r\n".encode("utf-16"))
    put(tmp_path / "b/x.txt", "")
    records = read(tmp_path)
    assert records[0].text == "één twee" and holds(records[0], noise(0))
    assert [record.problem is None for record in records] == [True, True, True, False]


def test_a_file_name_in_another_encoding(tmp_path):
    put(tmp_path / os.fsdecode(b"caf\xe9.wav"), noise(0))
    (record,) = read(tmp_path)
    assert "name is not UTF-8" in record.problem
    msgspec.json.encode(record)
