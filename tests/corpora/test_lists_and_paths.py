"""Lists without a header, and paths as other machines and people write them."""

import numpy as np
import pytest
import soundfile
from lhotse import AudioSource, CutSet, Recording
from support.converted import refusal, samples_of, texts_of
from support.formats import RATE, holds, noise, put, read

import streamload


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(4):
        put(tmp_path / f"in/wavs/u{n}.wav", noise(n))
    return tmp_path / "in"


def listed(corpus, form, texts, name="list.txt"):
    return put(corpus / name, "".join(form.format(n=n, text=text) + "\n" for n, text in enumerate(texts)))


@pytest.mark.parametrize(
    ("form", "columns"),
    [("wavs/u{n}.wav|{text}", ()), ("u{n}|spk_1|{text}", ()), ("P{n}, u{n}, {text}", ("prompt", "id", "text"))],
)
@pytest.mark.parametrize(
    "texts",
    [
        ["It is on.", '"to look into the roads', "Is it open?", 'and the bridges."'],
        ["It is on.", "We left, as planned,  at noon.", '"Yes," she said.', "And then,"],
        ["It is on.", "Either this | or that", "Is it open?", "Nobody rang."],
    ],
)
def test_the_last_column_is_the_text_whatever_it_holds(corpus, form, columns, texts):
    assert [record.text for record in read(listed(corpus, form, texts), columns=columns)] == texts


@pytest.mark.parametrize("mark", "|,")
def test_what_may_be_another_column_draws_a_warning(corpus, mark):
    source = listed(corpus, "u{n}" + mark + "{text}", ["one", f"two{mark}ann", "three"])
    with pytest.warns(UserWarning, match="list.txt:2: '.' is kept as a part of the text"):
        assert texts_of(source, columns="id,text")["u1"] == f"two{mark}ann"


@pytest.mark.parametrize("rows", ["u0|one|ann\nu1|two|bob", '"u0","one"\n"u1","two","bob"', "u0,one,\nu1,two,bob,"])
def test_further_columns_are_no_part_of_the_text(corpus, rows):
    assert "fields where 2 were expected" in refusal(put(corpus / "list.txt", rows), columns="id,text")


def test_a_quoted_text_on_two_lines(corpus):
    assert [record.text for record in read(listed(corpus, "u{n}|{text}", ['"a\nb"', "c"]))] == ["a\nb", "c"]


def test_a_late_comma_and_a_late_normalized_text(corpus):
    source = listed(corpus, "u0,{text}", ["one"] * 300 + ["one, two"])
    assert read(source, columns=("id", "text"))[-1].text == "one, two"
    last = read(listed(corpus, "u0|{text}", ["one"] * 300 + ["It costs $5.|It costs five."]))[-1]
    assert (last.text, last.meta) == ("It costs $5.", {"normalized_text": "It costs five."})


@pytest.mark.parametrize(
    ("labels", "are_speakers"),
    [("001 001 002 002", True), ("p225 p226", True), ("en de", False), ("en_US", False), ("1.5 2", False)],
)
def test_a_label_after_the_text(corpus, labels, are_speakers):
    source = listed(corpus, "u{n}.wav|It is number {n}, I think.|{text}", labels.split())
    if are_speakers:
        assert [record.meta for record in read(source)] == [{"speaker": label} for label in labels.split()]
    else:
        with pytest.warns(UserWarning, match="--columns audio,text,lang"):
            assert texts_of(source)["u0.wav"] == "It is number 0, I think."
        assert read(source, columns=("audio", "text", "lang"))[0].meta == {"lang": labels.split()[0]}


def test_numbered_speakers_before_phonemes(corpus):
    source = listed(corpus, "u{n}.wav|{n}|{text}", ["w\u026al j\u028a k\u028cm t\u0259de\u026a?"] * 3)
    assert read(source)[2].meta == {"speaker": "2"}


@pytest.mark.parametrize(
    "row",
    [
        {"audio_filepath": "/a/b.flac", "duration": 2, "text": "a", "lang": "en"},
        {"Speaker": "ann", "ID": " x ", "wav": "wavs\\u0.wav", "txt": "", "duration": "1,5", "n": 1},
        {"client_id": "ann", "key": "", "path": " u0.wav", "sentence": "a", "duration": -1},
        {"id": 7, "path": "wavs/u0", "text": None},
        {"path": "u0.wav", "text": "words.txt"},
        {"path": "u0.wav", "text": "a", "offset": 1, "duration": 2},
    ],
)
def test_a_row_means_the_same_early_and_late_in_a_manifest(corpus, row):
    put(corpus / "words.txt", "first words")
    first, *_, last = read(put(corpus / "m.jsonl", [row] * 250))
    last.where = first.where
    assert first.problem is None and last.encode() == first.encode()


@pytest.mark.parametrize(
    ("path", "root"),
    [
        (r"wavs\u{n}.wav", None),
        (r".\wavs\u{n}", None),
        ("/old/corpus/wavs/u{n}.wav", "in"),
        ("/old/corpus/wavs/u{n}", "in/wavs"),
        (r"D:\corpus\wavs\u{n}.wav", "in"),
        (r"\\server\share\u{n}.wav", "in/wavs"),
        ("DUMMY1/u{n}.wav", "in/wavs"),
    ],
)
@pytest.mark.parametrize("kind", ["list", "table", "json"])
def test_paths_from_elsewhere(corpus, path, root, kind):
    rows = [{"path": path.format(n=n), "text": "a"} for n in range(4)]
    body = "".join(f"{row['path']}|a\n" for row in rows)
    source = put(corpus / "m.txt", {"list": body, "table": "path|text\n" + body, "json": rows}[kind])
    records = read(source, audio_root=root and str(corpus.parent / root))
    assert [holds(record, noise(n)) for n, record in enumerate(records)] == [True] * 4


@pytest.mark.parametrize("write", [streamload.convert, streamload.index])
def test_a_moved_corpus_needs_the_root_that_the_error_asks_for(corpus, write):
    source = put(corpus / "wav.scp", "a /old/wavs/u0.wav\nb /old/wavs/u1.wav\n")
    assert "--audio-root" in refusal(source, write=write)
    assert np.array_equal(samples_of(source, write, audio_root=corpus)["b"]["audio"], noise(1)[:, 0])


def test_only_one_old_folder_becomes_the_root(corpus):
    source = put(corpus / "m.jsonl", [{"path": "/old/ann/u0.wav"}, {"path": "/old/bob/u1.wav"}])
    assert "/old/bob/u1.wav: the file does not exist" in refusal(source, audio_root=corpus / "wavs")


def test_suffixes_may_differ_but_not_compete(corpus):
    put(corpus / "wavs/a.1.flac", noise(5))
    records = read(put(corpus / "metadata.csv", "a.1|one\nu0|two\n"))
    assert holds(records[0], noise(5)) and holds(records[1], noise(0))
    put(corpus / "wavs/u0.flac", noise(6))
    assert "could be wavs/u0." in refusal(put(corpus / "m.csv", "path\nwavs/u0\n"))
    assert holds(read(put(corpus / "metadata.csv", "u0|two\n"))[0], noise(0))


def test_a_folder_without_its_text(corpus):
    put(corpus / "wavs/u0.lab", "0 3000000 sil\n3000000 7000000 a\n")
    assert set(texts_of(corpus, text_column="none").values()) == {""}


def test_clips_that_are_cut_already_are_never_cut_again(corpus):
    rows = [{"path": put(corpus / f"{at}.wav", noise(0, 1)).name, "start": at, "end": at + 1} for at in (0.25, 58)]
    source = put(corpus / "m.jsonl", rows)
    for write in (streamload.convert, streamload.index):
        assert "--start-column none" in refusal(source, write=write, on_error="skip")
    assert [sample["duration"] for sample in samples_of(source, start_column="none").values()] == [1, 1]


def test_several_paths_on_a_line_of_wav_scp(corpus):
    assert "several paths" in refusal(put(corpus / "wav.scp", "a wavs/u0.wav wavs/u1.wav\n"))
    source = put(corpus / "m.jsonl", [{"id": "a", "audio": ["wavs/u0.wav", "wavs/u1.wav"]}])
    assert len(samples_of(source)["a"]["audio"]) == 2


def test_a_space_in_an_rttm_name(corpus):
    put(corpus / "my talk.wav", noise(0))
    line = "SPEAKER my talk 1 0 0.1 <NA> <NA> ann <NA> <NA>\n"
    assert "write _ for each space" in refusal(put(corpus / "a.rttm", line))
    assert samples_of(put(corpus / "a.rttm", line.replace("my ", "my_")))["my_talk"]["turns"] == [(0, 0.1, "ann")]


def test_perturbed_cuts_of_opus_keep_the_rate_of_their_manifest(corpus):
    soundfile.write(corpus / "o.opus", noise(0, 3), 48000, format="OGG", subtype="OPUS")
    cuts = CutSet([Recording("o", [AudioSource("file", [0], str(corpus / "o.opus"))], RATE, RATE, 1.0).to_cut()])
    cuts = cuts + cuts.perturb_speed(0.9) + cuts.perturb_volume(0.5)
    cuts.to_file(corpus / "cuts.jsonl")
    stored = {id: (s["sample_rate"], len(s["audio"])) for id, s in samples_of(corpus / "cuts.jsonl").items()}
    assert stored == {cut.id: (RATE, pytest.approx(cut.num_samples, abs=1)) for cut in cuts}


@pytest.mark.parametrize("is_shar", [False, True])
def test_cuts_marked_skipme(corpus, is_shar):
    cuts = CutSet([Recording.from_file(corpus / f"wavs/u{n}.wav").to_cut() for n in range(3)])
    cuts[0].custom, cuts[1].custom = {"_skipme": "noisy"}, {"_skipme": ""}
    (corpus / "cuts").mkdir()
    cuts.to_shar(corpus / "cuts", {"recording": "wav"}) if is_shar else cuts.to_file(corpus / "cuts/cuts.jsonl")
    summary = streamload.convert(corpus / "cuts", "out", jobs=1)
    assert (summary.samples, summary.left_out) == (2, ("rows marked _skipme (1)",))
