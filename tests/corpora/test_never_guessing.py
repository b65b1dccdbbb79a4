"""Inputs that are easily misread. Each gives the right samples, or advice that does when it is followed."""

import io
import json
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment
from support.formats import RATE, encoded, noise, pack, put

import streamload
from streamload import DataError

LONG = noise(0, 4)[:, 0]
TWO = {"first words": LONG[RATE : 2 * RATE], "more words": LONG[3 * RATE :]}  # from 1 s to 2 s, and from 3 s to 4 s
SPANS = [("first words", 1, 2), ("more words", 3, 4)]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "in/long.wav", LONG)
    return tmp_path / "in"


def converted(source, **options):
    streamload.convert(source, "out", overwrite=True, jobs=1, **options)
    shards = streamload.ShardSet("out")
    return {sample["text"]: shards[sample["id"]] for sample in shards}


def assert_two(source, **options):
    samples = converted(source, **options)
    assert samples.keys() == TWO.keys()
    for text, audio in TWO.items():
        assert np.array_equal(samples[text]["audio"], audio)
    return samples["first words"]


def refused(source, message, **options):
    with pytest.raises(DataError, match=message):
        streamload.convert(source, "out", jobs=1, **options)


def clips(folder, *names):
    return [put(folder / name, audio) for name, audio in zip(names, TWO.values())]


def segments(corpus, start, end, scale=1):
    rows = [{"path": "long.wav", "text": text, start: a * scale, end: b * scale} for text, a, b in SPANS]
    return put(corpus / "m.jsonl", rows)


@pytest.mark.parametrize("names", [("begin_time", "end_time"), ("Start Time", "END"), ("offset", "end")])
def test_usual_times(corpus, names):
    assert_two(segments(corpus, *names))


@pytest.mark.parametrize(
    ("start", "end", "scale", "unit"),
    [
        ("onset", "end", 1, None),
        ("start", "stop", 1, None),
        ("from", "to", 1, None),
        ("start_ms", "end_ms", 1000, None),
        ("seg_begin", "seg_end", RATE, "samples"),
        ("a", "b", 1000, "ms"),
    ],
)
def test_other_times_stop_the_run_until_they_are_named(corpus, start, end, scale, unit):
    source = segments(corpus, start, end, scale)
    refused(source, "--start-column", on_error="skip")
    assert_two(source, start_column=start, end_column=end, time_unit=unit)


def test_times_in_another_unit(corpus):
    refused(segments(corpus, "start", "end", 1000), "--time-unit")
    assert_two(corpus / "m.jsonl", time_unit="ms")


def test_a_lone_end(corpus):
    source = put(corpus / "m.jsonl", [{"path": "long.wav", "text": "a", "end": 1}])
    refused(source, "has no start")
    assert len(converted(source, start_column="none")["a"]["audio"]) == len(LONG)
    assert len(converted(source, end_column="end")["a"]["audio"]) == RATE


@pytest.mark.parametrize("empty", [None, float("nan")])
@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_offset_among_others(corpus, empty, order):
    rows = [{"id": str(at), "path": "long.wav", "text": "a", "offset": at, "duration": 1} for at in (1, empty)]
    refused(put(corpus / "m.jsonl", rows[::order]), "offset is empty or not a number")


def test_one_file_with_several_texts(corpus):
    source = put(corpus / "m.jsonl", [{"id": text, "path": "long.wav", "text": text} for text in TWO])
    refused(source, r"m.jsonl:1 and .*m.jsonl:2 give different texts.*--start-column none", on_error="skip")
    assert converted(source, start_column="none").keys() == TWO.keys()


def test_times_that_only_the_audio_shows_to_be_cuts(corpus):
    members = {"a.wav": encoded(LONG), "a.json": b'{"text": "first words", "start": 1, "end": 2}'}
    refused(tar := pack(corpus / "a.tar", members), "all 4 s of the audio would be stored")
    assert np.array_equal(converted(tar, start_column="start")["first words"]["audio"], TWO["first words"])


@pytest.mark.parametrize(
    ("audio", "labels", "advice"),
    [
        (LONG, {"start": 1, "end": 2}, "all 4 s of the audio.*`convert`.*--start-column"),
        (np.stack([LONG, -LONG], 1), {"channel": 1}, "2 channels.*`convert`.*--channel-column channel"),
    ],
)
def test_index_warns_once_of_labels_that_mean_a_part_of_the_audio(corpus, tmp_path, audio, labels, advice):
    label = json.dumps({"text": "words", **labels}).encode()
    tars = [pack(corpus / f"{key}.tar", {f"{key}.wav": encoded(audio), f"{key}.json": label}) for key in "ab"]
    with pytest.warns(UserWarning, match=f"a.tar:a.wav: .*{advice}") as warned:
        assert streamload.index(tars, tmp_path / "indexed", jobs=1).samples == 2
    assert sum("`convert`" in str(warning.message) for warning in warned) == 1


def test_speechbrain(corpus):
    rows = "".join(f"c{a},4.0,$data_root/long.wav,{a * RATE},{b * RATE},s1,{text}\n" for text, a, b in SPANS)
    source = put(corpus / "t.csv", "ID,duration,wav,start,Stop,spk_id,wrd\n" + rows)
    assert assert_two(source, audio_root=corpus)["meta"]["speaker"] == "s1"
    wav = {"file": "{data_root}/long.wav"}
    rows = {f"c{a}": {"wav": wav | {"start": a * RATE, "stop": b * RATE}, "words": text} for text, a, b in SPANS}
    assert assert_two(put(corpus / "t.json", json.dumps(rows, indent=2)), audio_root=corpus)["id"] == "c1"


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("key", ["text_tn", "text"])
def test_gigaspeech_and_wenetspeech(corpus, indent, key):
    parts = [{"sid": t, "begin_time": a, "end_time": b, key: t, "subsets": ["{XL}"]} for t, a, b in SPANS]
    parts.append(parts[0] | {"sid": "held out", "subsets": ["{DEV}"]})
    whole = {"dataset": "G", "audios": [{"aid": "A", "path": "long.wav", "segments": parts}]}
    refused(source := put(corpus / "G.json", json.dumps(whole, indent=indent)), "DEV, XL.*--subset")
    assert_two(source, subset="XL")


def test_a_json_array_is_read_and_other_nesting_points_to_iterables(corpus):
    rows = [{"path": "long.wav", "text": text, "start": a, "end": b} for text, a, b in SPANS]
    assert_two(put(corpus / "a.json", json.dumps(rows, indent=1)))
    refused(put(corpus / "b.json", json.dumps({"version": 1, "data": rows}, indent=1)), r"streamload.convert\(dicts")
    assert_two({"audio": streamload.Audio("in/long.wav", start=a, end=b), "text": t} for t, a, b in SPANS)


def test_a_channel_for_each_row(corpus):
    put(corpus / "call.wav", np.stack(list(TWO.values()), 1))
    source = put(
        corpus / "m.jsonl",
        [{"id": t, "wav": "call.wav", "offset": 0, "duration": 1, "channel": c, "text": t} for c, t in enumerate(TWO)],
    )
    refused(source, "--channel-column channel", on_error="skip")
    assert_two(source, channel_column="channel")
    assert converted(source, channel_column="none")["more words"]["audio"].shape == (2, RATE)


@pytest.mark.parametrize(
    "line", ["{n}|spk_{n}|{text}", "wavs/{n}.wav|{n}|{text}", "wavs/{n}.wav|{text}", "{n}|{text}|{text}"]
)
def test_piper_and_vits_lists(corpus, line):
    clips(corpus, "wavs/0.wav", "wavs/1.wav")
    assert_two(put(corpus / "list.txt", "".join(line.format(n=n, text=t) + "\n" for n, t in enumerate(TWO))))


def test_a_list_that_does_not_show_its_text(corpus):
    clips(corpus, "0.wav", "1.wav")
    source = put(corpus / "list.txt", "".join(f"{n}.wav|ann|EN|{text}\n" for n, text in enumerate(TWO)))
    refused(source, "--columns")
    assert assert_two(source, columns="audio,speaker,lang,text")["meta"] == {"speaker": "ann", "lang": "EN"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.txt", "long.wav|spk_1|\n", "--columns"),
        ("sb.json", json.dumps({"a": {"wav": "long.wav"}, "b": {"wav": "long.wav", "words": "b"}}), "has none"),
        ("transcripts.txt", "1_2_3\ta\tchecked\n", "third column"),
    ],
)
def test_a_text_that_is_not_where_it_should_be(corpus, name, content, message):
    refused(put(corpus / name, content), message, audio_root=corpus)


def test_a_named_speaker(corpus):
    source = put(corpus / "m.jsonl", [{"wav": "long.wav", "text": "a", "voice": "ann"}])
    assert converted(source, speaker_column="voice")["a"]["meta"]["speaker"] == "ann"


@pytest.mark.parametrize("column", [None, "text_filepath"])
def test_transcripts_in_files(corpus, column):
    rows = [
        {"wav": str(wav), "text_filepath": put(wav.with_suffix(".txt"), text + "\n").name}
        for wav, text in zip(clips(corpus, "a.wav", "b.wav"), TWO)
    ]
    assert_two(put(corpus / "m.json", rows), text_column=column)


def test_numbers_before_a_sentence(corpus):
    for wav, text in zip(clips(corpus / "timit", "SA1.WAV", "SA2.WAV"), TWO):
        put(wav.with_suffix(".TXT"), f"0 {RATE} {text}\n")
    assert_two(corpus / "timit")


def test_stm(corpus):
    put(corpus / "ted/sph/talk.sph", encoded(LONG, "NIST"))
    lines = [";; a comment", "talk 1 gap 0 1 <o,,unknown> ignore_time_segment_in_scoring"]
    put(corpus / "ted/stm/talk.stm", "\n".join(lines + [f"talk 1 ann {a} {b} <o,f0,female> {t}" for t, a, b in SPANS]))
    assert assert_two(corpus / "ted")["meta"]["speaker"] == "ann"


def test_mls(corpus):
    clips(corpus / "mls/audio/10/20", "10_20_0.flac", "10_20_1.flac")
    put(corpus / "mls/transcripts.txt", "".join(f"10_20_{n}\t{text}\n" for n, text in enumerate(TWO)))
    assert assert_two(corpus / "mls")["id"] == "10_20_0"


def test_fairseq(corpus):
    clips(corpus / "audio", "0.wav", "1.wav")
    source = put(corpus / "train.tsv", f"{corpus / 'audio'}\n0.wav\t{RATE}\n1.wav\t{RATE}\n")
    put(corpus / "train.wrd", "\n".join(TWO))
    put(corpus / "train.km", "1 2\n3\n")
    assert assert_two(source, fields=["km=@in/train.km"])["km"].tolist() == [1, 2]
    rows = "".join(f"u{a}\tlong.wav:{a * RATE}:{RATE}\t{text}\n" for text, a, _ in SPANS)
    assert_two(put(corpus / "s2t.tsv", "id\taudio\ttgt_text\n" + rows))


def test_fleurs(corpus):
    clips(corpus / "audio/dev", "10.wav", "11.wav")
    rows = "".join(f"7\t1{n}.wav\t{text.title()}.\t{text}\tf i |\t{RATE}\tMALE\n" for n, text in enumerate(TWO))
    assert_two(put(corpus / "dev.tsv", rows))


@pytest.mark.parametrize("column", ["none", "wav"])
def test_ids_that_mostly_repeat_are_not_skipped(corpus, column):
    rows = [{"id": n % 2, "wav": put(corpus / f"{n}.wav", noise(n)).name, "text": str(n)} for n in range(6)]
    with pytest.raises(DataError, match=r"--id-column \(none makes ids from file names\)$"):
        streamload.convert(put(corpus / "m.jsonl", rows), "out", on_error="skip")
    assert len(converted(corpus / "m.jsonl", id_column=column)) == 6


def test_labels_beside_a_folder_of_audio(corpus):
    put(corpus / "labels/all.trn", "first words (long.wav)\n")
    refused(corpus, "all.trn .*unused; take the audio alone with --format folder")
    assert streamload.convert(corpus, "out", format="folder").left_out == (".trn files (1)",)


def test_a_diarization_manifest(corpus):
    put(corpus / "a.rttm", "SPEAKER long 1 1.0 2.0 <NA> <NA> ann <NA> <NA>\n")
    row = {"audio_filepath": "long.wav", "offset": 0, "duration": None, "text": "-", "rttm_filepath": "a.rttm"}
    assert converted(put(corpus / "m.json", [row]))[""]["turns"] == [(1.0, 3.0, "ann")]


def lhotse_cuts(corpus, **labels):
    whole = Recording.from_file(corpus / "long.wav").to_cut()
    cuts = [whole.truncate(offset=a, duration=1) for _, a, _ in SPANS]
    for cut, text in zip(cuts, TWO):
        cut.supervisions = [SupervisionSegment(text, "long", 0, 1, **{key: make(text) for key, make in labels.items()})]
    return CutSet(cuts)


def test_libriheavy(corpus):
    lhotse_cuts(corpus, custom=lambda text: {"texts": [text, text.upper()]}).to_file(source := corpus / "c.jsonl.gz")
    assert_two(source)
    refused(source, "no field 'typo' among text, texts", text_column="typo")


def test_shar_in_one_piece(corpus):
    (corpus / "shar").mkdir()
    lhotse_cuts(corpus, text=str).to_shar(corpus / "shar", {"recording": "flac"}, shard_size=None)
    assert_two(corpus / "shar")


def test_an_option_that_the_reader_has_no_use_for(corpus):
    put(corpus / "wav.scp", "a long.wav\n")
    refused(corpus, "'kaldi', which has no use for --text-column", text_column="words")


@pytest.mark.parametrize(
    ("table", "content"),
    [("train.tsv", "client_id\tpath\tsentence\nc\t0.wav\t{}\nc\t1.wav\t{}\n"), ("clips/x.trans.txt", "0 {}\n1 {}\n")],
)
def test_a_published_archive(corpus, table, content):
    members = {f"clips/{n}.wav": encoded(audio) for n, audio in enumerate(TWO.values())}
    archive = pack(corpus / "a.tar.gz", members | {table: content.format(*TWO).encode()}, "w:gz")
    refused(archive, "unpack the archive first", on_error="skip")
    assert streamload.convert(archive, "out", text_column="none").without_text == 2
    with tarfile.open(archive) as tar:
        for member in tar:
            put(corpus / "unpacked" / member.name, tar.extractfile(member).read())
    assert_two(corpus / "unpacked" / (table if table.endswith("tsv") else ""))


def test_nemo_tars_with_a_forced_codec(corpus):
    pack(corpus / "t/audio_0.tar", {f"{n}.flac": encoded(audio, "FLAC") for n, audio in enumerate(TWO.values())})
    rows = [{"audio_filepath": f"{n}.wav", "duration": 1, "text": text, "shard_id": 0} for n, text in enumerate(TWO)]
    assert_two(put(corpus / "t/tarred_audio_manifest.json", rows))


def test_cues_in_a_tar(corpus):
    cues = [{"start": a * 1000, "end": b * 1000, "text": text} for text, a, b in SPANS]
    assert_two(pack(corpus / "a.tar", {"a.json": json.dumps({"transcript": cues}).encode(), "a.wav": encoded(LONG)}))


def parquet(path, text, kind="binary"):
    data = encoded(TWO[text])
    cell = pa.array([data]) if kind == "binary" else pa.array([np.frombuffer(data, np.int8)], pa.list_(pa.int8()))
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": [text], "audio_bytes": cell}), path)


@pytest.mark.parametrize("split", ["val", "eval", "dev", "testing"])
def test_parquet_splits_are_not_merged(corpus, split):
    parquet(corpus / "p/train-0.parquet", "first words")
    parquet(corpus / "p/train-1.parquet", "more words", "int8")
    parquet(corpus / f"p/{split}-0.parquet", "more words")
    refused(corpus / "p", "several splits")
    assert_two(corpus / "p/train-*.parquet")
    assert_two(corpus / "p/train-{0..1}.parquet")


def test_a_table_of_one_column_has_no_comments(corpus):
    clips(corpus, "#1.wav", "2.wav")
    assert streamload.convert(put(corpus / "m.csv", "path\n#1.wav\n2.wav\n"), "out").samples == 2


def one_file(corpus, name, data):
    return put(corpus / "m.jsonl", [{"wav": put(corpus / name, data).name, "text": "a"}])


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AU", "AIFF", "NIST", "OGG", "MP3"])
def test_audio_that_is_cut_short(corpus, ffmpeg, format):
    data = encoded(np.stack([LONG, LONG], 1), format)
    assert converted(one_file(corpus, "whole", data))["a"]["duration"] == 4
    source = one_file(corpus, "cut", data[: len(data) * 2 // 3])
    refused(source, "cut short.*ffmpeg", overwrite=True)
    subprocess.run([ffmpeg, "-v", "quiet", "-i", corpus / "cut", corpus / "anew.wav"], check=True)
    assert 1 < converted(one_file(corpus, "cut", (corpus / "anew.wav").read_bytes()))["a"]["duration"] < 3


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 0x80000000])
def test_a_placeholder_is_no_sign_of_a_cut(corpus, size):
    data = encoded(LONG)
    source = one_file(corpus, "piped.wav", data[:40] + size.to_bytes(4, "little") + data[44:])
    assert np.array_equal(converted(source)["a"]["audio"], LONG)


@pytest.mark.parametrize("change", [("-ac", "2"), ("-ar", "8000"), ()])
def test_a_flac_stream_that_changes(corpus, ffmpeg, change):
    first, second = (
        subprocess.check_output([ffmpeg, "-v", "error", "-i", corpus / "long.wav", *options, "-f", "flac", "-"])
        for options in ((), change)
    )
    source = one_file(corpus, "a.flac", first + (second[second.index(b"\xff\xf8", 8000) :] if change else second))
    refused(source, "FLAC stream changes.*join the parts")
    subprocess.run([ffmpeg, "-v", "quiet", "-i", corpus / "a.flac", corpus / "b.flac"], check=True)
    anew = converted(one_file(corpus, "a.flac", (corpus / "b.flac").read_bytes()))
    assert anew["a"]["duration"] == pytest.approx(8, abs=0.1 if change else 0.3)  # ffmpeg drops a frame at a join


def test_what_only_ffmpeg_reads(corpus, ffmpeg):
    def run(*arguments):
        return subprocess.check_output([ffmpeg, "-v", "error", *map(str, arguments)])

    run("-i", corpus / "long.wav", "-af", "volume=4,aformat=s16", "-c:a", "aac", "loud.m4a")
    theirs, _ = soundfile.read(io.BytesIO(run("-i", "loud.m4a", "-c:a", "pcm_f32be", "-f", "au", "-")), dtype="float32")
    tar = pack(corpus / "a.tar", {"a.m4a": (corpus.parent / "loud.m4a").read_bytes(), "a.txt": b"a"})
    with pytest.raises(DataError, match="only by `streamload convert`"):
        streamload.index(tar, "out")
    assert abs(theirs).max() > 1 and np.array_equal(converted(tar)["a"]["audio"], theirs)
    run("-f", "lavfi", "-i", "color=s=64x64:d=1", "-c:v", "mpeg4", corpus / "v.mp4")
    refused(put(corpus / "m.jsonl", [{"wav": "v.mp4"}]), "no audio track", overwrite=True)


def test_a_raw_file_can_be_skipped(corpus):
    put(corpus / "b.raw", bytes(4000))
    summary = streamload.convert(
        put(corpus / "m.jsonl", [{"wav": "long.wav"}, {"wav": "b.raw"}]), "out", on_error="skip"
    )
    assert (summary.samples, summary.skipped) == (1, 1)


def test_a_dry_run_writes_nothing_and_reads_little(corpus):
    rows = [{"wav": "long.wav", "sentence": f"t{n}", "start": n, "end": n + 1, "clean": "c.wav"} for n in range(300)]
    source = put(corpus / "m.jsonl", [*rows, {"onset": "a fault that lies too far in", "from": 1}])
    shown = streamload.convert(source, "out", dry_run=True).preview
    for part in ("jsonl", "text from 'sentence'", "Unused        clean", "long.wav, 1 to 2 s", "'t1'"):
        assert part in shown
    assert not (corpus.parent / "out").exists()


def test_a_huge_member_of_a_small_archive_is_refused_unread(corpus):
    with tarfile.open(corpus / "a.tar.gz", "w:gz", compresslevel=1) as tar, open("/dev/zero", "rb") as zeros:
        member = tarfile.TarInfo("a.wav")
        member.size = 260 << 20
        tar.addfile(member, zeros)
    refused(corpus / "a.tar.gz", "a.tar.gz: .*a.wav.*unpack")


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        (["José|Buenos días a todos", "María|Hasta luego", "José|Muchas gracias"], None),
        (["张三|今天天气很好啊", "李四|我们明天见面吧"], None),
        (["Mary Smith|Hello", "John Doe|Yes"], None),
        (["21|twenty one", "32|thirty two"], None),
        (["A1|A one", "B52|B fifty two"], None),
        (["张三|今天天气很好啊", "张三|我们明天见面吧"], "今天天气很好啊"),
        (["p225|Hello there", "p226|Good morning"], "Hello there"),
        (["Hello there|h\u0259l\u02c8o\u028a", "Good day|\u0261\u028ad de\u026a"], "Hello there"),
        (["今天天气很好啊|jin1 tian1", "我们明天见面吧|wo3 men5"], "今天天气很好啊"),
    ],
)
@pytest.mark.parametrize("column", [None, "text"])
def test_three_columns_are_read_only_where_the_text_is_clear(corpus, rows, text, column):
    clips(corpus, "wavs/0.wav", "wavs/1.wav")
    source = put(corpus / "metadata.csv", "".join(f"{n}|{row}\n" for n, row in enumerate(rows)))
    if text is None:
        refused(source, "--columns", text_column=column)
    else:
        assert converted(source, text_column=column)[text]["id"] == "0"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            [{"start_ms": 1000, "duration": 1.5}],
            {"start_column": "start_ms", "time_unit": "ms"},
            "seems to be in seconds",
        ),
        ([{"start": 0, "end": 1}, {"start": 1, "end": None}], {}, "write -1 for the file's end"),
        ([{"offset": 1, "duration": None}, {"offset": 2, "duration": 1}], {}, "write 0 for the file's end"),
        ([{"offset": 1, "num_samples": RATE}], {}, "'num_samples' looks like a time"),
        ([{"audio": {"path": "long.wav", "start": 1, "end": 2}}], {}, "times inside 'audio'"),
        ([{"audio": {"file": "long.wav", "start": 1, "end": 2}}], {}, "times inside 'audio'"),
        ([{"timestamp": [1, 2]}], {}, "not read from a list"),
        ([{"id": "a", "duration": 1.0, "start": 1000, "stop": 2000}], {}, "--time-unit"),
        ([{"text": "txt/absent.txt"}], {}, "absent.txt does not exist"),
    ],
)
def test_what_is_only_half_understood(corpus, rows, options, message):
    refused(put(corpus / "m.jsonl", [{"audio": "long.wav", "text": "a"} | row for row in rows]), message, **options)


LABELS = {"text": "long a", "etc/PROMPTS": "mfc/long A", "etc/txt.done.data": '( long "A." )', "long.trn": "a"}
LABELS["lists/dev.tsv"] = "ann\tlong.mp3\ta"
NO_LABELS = {"README.txt": "long recordings", "md5sums.txt": "1f long.wav", "long.csv": "0.1,220", "info.csv": "a,b"}


@pytest.mark.parametrize("name", [*LABELS, *NO_LABELS])
@pytest.mark.parametrize("is_packed", [False, True])
def test_other_files_stop_the_run_only_if_they_hold_labels(corpus, name, is_packed):
    content = (LABELS | NO_LABELS)[name].encode()
    if is_packed:
        source = pack(corpus.parent / "a.tar", {"long.wav": encoded(LONG), name: content})
    else:
        source, _ = corpus, put(corpus / name, content)
    if name in ("text", "etc/PROMPTS") and not is_packed:
        assert converted(source).keys() == {content.decode()[-1]}
    elif name in LABELS:
        refused(source, "would go unused")
    elif (name, is_packed) != ("md5sums.txt", True):  # in a tar, that is a sample's text without its audio
        assert len(streamload.convert(source, "out").left_out) == 1
    else:
        refused(source, "has txt but no audio")


def test_speakers_at_the_same_time_have_their_own_ids(corpus):
    assert converted(put(corpus / "long.stm", "long 1 ann 1 2 a\nlong 1 bob 1 2 b\n"))["b"]["id"] == "long@1-2/bob"
    put(corpus / "call.wav", np.stack(list(TWO.values()), 1))
    rows = [{"wav": "call.wav", "channel": channel, "text": text} for channel, text in enumerate(TWO)]
    assert_two(put(corpus / "m.jsonl", rows), channel_column="channel")


def test_timed_labels_are_no_transcript(corpus):
    put(corpus / "long.lab", "0 1000000 sil\n1000000 3000000 a\n")
    refused(corpus, "list of timed labels")
