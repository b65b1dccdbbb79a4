"""Timed text, and transcripts that lie apart from their audio."""

import numpy as np
import pytest
from praatio import textgrid
from support.converted import advised, refusal, samples_of, texts_of
from support.formats import RATE, holds, noise, put, read

import streamload

LONG = noise(0, 4)
SRT = "1\n00:00:01,000 --> 00:00:02,000\n<i>first</i>\nwords\n\n2\n00:00:03,000 --> 00:00:04,000\n{\\an8}<unk> & 1984\n"
VTT = "WEBVTT\n\nNOTE no\n\nintro\n00:01.000 --> 00:02.000 line:0\n<c.a>first</c> words\n\n"
VTT += "00:03.000 --> 00:04.000\n&lt;unk> &amp; 1984\n"
CTM = ";; no\nlong 1 1 0.4 first 0.9\nlong 1 1.5 0.5 words\nlong 1 2 1 <eps>\n"
CTM += "long 1 3 0.2 <unk>\nlong 1 3.5 0.5 1984\nlong 1 3.2 0.2 &\n"
TEXTS = {"long@1-2": "first words", "long@3-4": "<unk> & 1984"}


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "in"


def grid(path, form="long_textgrid", **tiers):
    made = textgrid.Textgrid()
    for name, entries in tiers.items():
        made.addTier(textgrid.IntervalTier(name, entries, 0, 4))
    made.save(str(path), form, includeBlankSpaces=True)
    return path


def texts(source, **options):
    records = read(source, **options)
    assert [record.problem for record in records] == [None] * len(records)
    return {record.id: record.text for record in records}


@pytest.mark.parametrize("name", ["long.srt", "subs/long.en.vtt", "ctm/all.ctm", "long.TextGrid", "text/long.TextGrid"])
def test_timed_text_gives_segments(corpus, name):
    put(corpus / "long.wav", LONG)
    file = put(corpus / name, {"srt": SRT, "vtt": VTT, "ctm": CTM}.get(name[-3:], ""))
    if name.endswith("TextGrid"):
        form = "short_textgrid" if "/" in name else "long_textgrid"
        grid(file, form, ann=[(1, 2, "first words"), (3, 4, "<unk> & 1984")])
    for source, write in ((corpus, streamload.convert), (file, streamload.index)):
        samples = samples_of(source, write)
        assert {id: sample["text"] for id, sample in samples.items()} == TEXTS
        assert np.array_equal(samples["long@1-2"]["audio"], LONG[RATE : 2 * RATE, 0])


@pytest.mark.parametrize(("name", "text"), [("long.srt", SRT), ("long.vtt", VTT)])
def test_subtitles_from_windows_with_spaces_at_line_ends(corpus, name, text):
    put(corpus / "long.wav", LONG)
    assert texts(put(corpus / name, f"\n{text}".replace("\n", " \r\n").encode("utf-16"))) == TEXTS


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("03,000 -->", "03,000 ->", "long.srt:7: .* is not like"),
        ("00:00:03,000", "00:00:73,000", "long.srt:7: .* is not like"),
        ("\n2\n", "\n", "long.srt:6: the cue has no number"),
        ("00:00:04,000", "00:00:02,000", "long.srt at 3 s.*runs from 3 s to 2 s"),
    ],
)
def test_no_faulty_cue_is_passed_over(corpus, right, wrong, message):
    put(corpus / "long.wav", LONG)
    with pytest.raises(streamload.DataError, match=message):
        samples_of(put(corpus / "long.srt", SRT.replace(right, wrong)))


def test_rolling_captions_give_each_line_once(corpus):
    put(corpus / "long.wav", LONG)
    cues = [(0, 1, " \nno<00:00:00.500><c> no</c>"), (1, 1.01, "no no\n "), (1.01, 2, "no no\nyes"), (2, 2.01, "yes")]
    cues.append((2.01, 3, "yes\nyes"))
    put(corpus / "long.vtt", "WEBVTT\n\n" + "".join(f"00:{a:06.3f} --> 00:{b:06.3f}\n{t}\n\n" for a, b, t in cues))
    assert texts(corpus) == {"long@0-1": "no no", "long@1.01-2": "yes", "long@2.01-3": "yes"}


def test_titles_with_dots_and_several_languages(corpus):
    for n in (1, 2):
        put(corpus / f"Ep. {n}.wav", noise(n, 1))
        for language in ("de", "en"):
            put(corpus / f"Ep. {n}.{language}.vtt", f"WEBVTT\n\n00:00.000 --> 00:01.000\n<v Ann>{language} {n}\n")
    first, second = read(corpus, text_column=advised(refusal(corpus, on_error="skip"), "--text-column"))
    assert (first.text, second.text, first.meta) == ("en 1", "en 2", {"speaker": "Ann"})
    assert holds(second, noise(2, 1))
    assert "no file RECORDING.fr.vtt" in refusal(corpus, text_column="fr.vtt")


def test_a_transcript_beside_the_audio_comes_before_subtitles(corpus):
    for name, content in {"long.wav": LONG, "long.txt": "all of it", "long.srt": SRT}.items():
        put(corpus / name, content)
    assert texts(corpus) == {"long": "all of it"}
    assert texts(corpus, format="subtitles") == TEXTS


def test_tiers_are_layers_or_speakers_as_the_user_says(corpus):
    put(corpus / "long.wav", LONG)
    grid(corpus / "long.TextGrid", words=[(1, 1.5, "a"), (1.5, 2, "b")], ann=[(1, 2, "c")])
    message = refusal(corpus, on_error="skip")
    assert texts(corpus, text_column="words") == {"long@1-2": "a b"}
    records = read(corpus, speaker_column=advised(message, "--speaker-column"))
    assert [(record.id, record.meta["speaker"]) for record in records] == [
        ("long@1-2", "words"),
        ("long@1-2/ann", "ann"),
    ]


def test_an_aligners_phones_and_silences_are_no_text(corpus):
    put(corpus / "long.wav", LONG)
    words, phones = [(0, 1, "sil"), (1, 1.4, "a"), (1.4, 1.5, "sp"), (1.5, 2, "b")], [(1, 2, "AH0")]
    grid(corpus / "long.TextGrid", word=words, phone=phones)
    assert texts(corpus) == {"long@1-2": "a b"}
    assert texts(corpus, text_column="phone") == {"long@1-2": "AH0"}
    grid(corpus / "long.TextGrid", **{"ann - words": words, "ann - phones": phones, "bob - words": [(3, 4, "c")]})
    records = read(corpus, speaker_column=advised(refusal(corpus), "--speaker-column"))
    assert [(record.text, record.meta["speaker"]) for record in records] == [("a b", "ann"), ("c", "bob")]
    turkish = "long 1 1 0.2 onu\nlong 1 1.2 0.2 sil\nlong 1 1.4 0.6 bir<space>an\n"
    assert texts(put(corpus / "long.ctm", turkish)) == {"long@1-2": "onu sil bir an"}


@pytest.mark.parametrize("form", ["long_textgrid", "short_textgrid"])
def test_a_textgrid_that_is_cut_after_any_line(corpus, form):
    put(corpus / "long.wav", LONG)
    file = grid(corpus / "long.TextGrid", form, ann=[(1, 2, "a")], bob=[(3, 4, "b")])
    lines = file.read_text().strip().splitlines(keepends=True)
    for count in range(len(lines)):
        (record,) = read(put(file, "".join(lines[:count])), speaker_column="tier")
        assert "no whole TextGrid" in record.problem


def test_a_blank_line_within_a_webvtt_cue(corpus):
    put(corpus / "long.wav", LONG)
    assert (
        texts(put(corpus / "long.vtt", VTT.replace("\n<c.a>", "\n\n<c.a>").replace("> words", ">\n\nwords"))) == TEXTS
    )


@pytest.mark.parametrize("channels", ["AB", "12", "01"])
def test_the_sides_of_a_call_in_ctm(corpus, channels):
    put(corpus / "call.wav", both := noise(0, 1, 2))
    left, right = read(put(corpus / "a.ctm", "".join(f"call {channel} 0 1 hello\n" for channel in channels)))
    assert holds(left, both[:, :1]) and holds(right, both[:, 1:]) and left.id != right.id


def test_words_without_a_pause_make_segments_of_bounded_length(corpus):
    put(corpus / "long.wav", LONG)
    records = read(put(corpus / "a.ctm", "".join(f"long 1 {n} 1 w\n" for n in range(70))))
    assert [(record.start, record.end) for record in records] == [(0, 30), (30, 60), (60, 70)]


@pytest.mark.parametrize(
    ("audio", "text"),
    [
        ("wav48/{who}/1_mic1.flac", "txt/{who}/1.txt"),
        ("{who}/audio/1.wav", "{who}/transcript/1.txt"),
        ("wav/train/{who}.wav", "labels/{who}.lab"),
    ],
)
def test_transcripts_in_a_parallel_folder(corpus, audio, text):
    for n, who in enumerate(("ann", "bob")):
        put(corpus / audio.format(who=who), noise(n))
        put(corpus / text.format(who=who), f"by {who}\n")
    for write in (streamload.convert, streamload.index):
        by_text = {sample["text"]: sample["audio"] for sample in samples_of(corpus, write).values()}
        assert len(by_text) == 2 and np.array_equal(by_text["by bob"], noise(1)[:, 0])


def test_a_transcript_never_goes_to_another_speaker(corpus):
    for name in ("wav/ann/1.wav", "wav/bob/2.wav", "txt/ann/1.txt", "txt/ann/2.txt"):
        put(corpus / name, noise(0) if name.endswith("wav") else "words")
    assert "bob/2.wav" in refusal(corpus)
    assert texts_of(corpus, on_error="skip") == {"wav/ann/1": "words"}


def test_folders_that_compete(corpus):
    for name in ("clean/1.wav", "noisy/1.wav", "raw/1.txt", "tidy/1.txt"):
        put(corpus / name, noise(0) if name.endswith("wav") else name[:3])
    assert "only one of them with --audio-root" in refusal(corpus)
    message = refusal(corpus, audio_root=corpus / "clean")
    assert texts(corpus / "tidy", audio_root=advised(message, "--audio-root")) == {"1": "tid"}


@pytest.mark.parametrize("name", ["transcript/aishell_v0.8.txt", "transcripts.txt", "text"])
def test_transcripts_in_one_file(corpus, name):
    put(corpus / "audio/train/S1/A1.wav", noise(0))
    put(corpus / "audio/train/S2/A2.wav", noise(1))
    file = put(corpus / name, "A2 请 把 门\nA1 a, b\n")
    assert texts(corpus) == texts(file) == {"A1": "a, b", "A2": "请 把 门"}
    assert holds(read(file)[0], noise(1))
    assert texts(file, audio_root=str(corpus / "audio/train/S1")) == {"A1": "a, b"}


@pytest.mark.parametrize("between", [":", ".wav: ", " :: ", " : "])
def test_a_mark_between_a_name_and_its_text(corpus, between):
    put(corpus / "wav/A1.wav", noise(0))
    put(corpus / "transcript_utf8.txt", f"A1{between}at 10:30 sharp\n")
    assert texts(corpus) == {"A1": "at 10:30 sharp"}


def test_a_listed_path_leads_to_its_own_folder(corpus):
    for name in ("ann/1", "bob/1", "bob/2"):
        put(corpus / f"wav/{name}.wav", noise(0))
    bob, ann, eve = read(put(corpus / "text", "bob/1.wav b\nann/1.wav a\neve/2.wav e\n"))
    assert [(bob.id, bob.text), (ann.id, ann.text)] == [("wav/bob/1", "b"), ("wav/ann/1", "a")]
    assert "no audio for 'eve/2.wav'" in eve.problem


@pytest.mark.parametrize(("tag", "text"), [("description", ""), ("en", "words"), ("original", "words")])
def test_not_every_text_named_after_a_recording_is_its_transcript(corpus, tag, text):
    put(corpus / "Ep. 1.wav", LONG)
    put(corpus / f"Ep. 1.{tag}.txt", "words")
    assert texts(corpus) == {"Ep. 1": text}


def test_a_list_in_another_layout_points_to_the_iterable(corpus):
    put(corpus / "wav/a1.wav", LONG)
    put(corpus / "prompts.txt", '( a1 "one" )\n( a2 "two" )\n')
    assert "converts from Python" in refusal(corpus)


def test_other_lists_are_read_as_the_error_advises(corpus):
    put(corpus / "wav/a1.wav", LONG)
    file = put(corpus / "doc/labels.txt", "a1 first words\n")
    message = refusal(corpus)
    options = {"format": advised(message, "--format"), "audio_root": advised(message, "--audio-root")}
    assert str(file) in message and texts(file, **options) == {"a1": "first words"}
    file.unlink()
    file = put(corpus / "doc/all.stm", "a1 1 ann 1 2 first words\n")
    assert texts(file, audio_root=advised(refusal(corpus), "--audio-root")) == {"a1@1-2": "first words"}
