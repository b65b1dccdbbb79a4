import json
import re
import shlex
import shutil
import zlib

import numpy as np
import pytest
from benchmarks.range_server import web_server
from support.fields import expected
from support.formats import encoded, put
from support.pages import cards_of, flagged
from support.recordings import corpus_of_kind, write_recording
from support.sets import RATE, ROOT, lengths, signal

import streamload
from streamload import Array, Audio, Mix, ShardSet, show
from streamload.cli import app
from streamload.report import cards, page, scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # convert warns of the planted faults too
TEXT = "fifteen letters"


def sample(name, audio=None, text=TEXT, **meta):
    return {"id": name, "text": text, "audio": Audio(signal(name, 1) if audio is None else audio, rate=RATE)} | meta


def converted(folder, samples, **options):
    streamload.convert(iter(samples), folder, jobs=1, **options)
    return folder


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """A folder with shards/train, whose faulty samples are named for their fault, and shards/dev."""
    folder = tmp_path_factory.mktemp("faulty")
    tone = np.sin(np.arange(RATE, dtype=np.float32) * 2 * np.pi * 100 / RATE)
    good = [sample(f"good{n}", speaker=f"s{n % 2}", lang="de" if n < 5 else "en") for n in range(20)]
    good += [sample("good-tone", tone * 0.9), sample("good-quiet", signal("quiet", 1) / 20)]
    bad = [
        sample("empty", text=" "),
        sample("dense", text="x" * 41),
        sample("dense-copy", signal("good1", 1), text="x" * 50),
        sample("sparse", signal("sparse", 4), text="a"),
        sample("silent", np.zeros(RATE, np.float32)),
        sample("silent-offset", np.full(RATE, 0.25, np.float32)),
        sample("clipped", np.clip(tone * 2, -1, 1)),
        sample("clipped-then-quiet", np.clip(tone, -0.4, 0.4)),
        sample("leaked"),
        sample("known-voice", speaker="ann"),
    ]
    converted(folder / "shards/train", good + bad, shard_size=0.2)
    converted(folder / "shards/dev", [sample("a", signal("leaked", 1)), sample("b", speaker="ann")])
    return folder


def test_each_planted_fault_is_found_and_nothing_else(faulty):
    shown = show(faulty / "shards/train", faulty / "shards/dev")
    assert flagged(shown) == {
        "empty_text": ["empty"],
        "dense_text": ["dense", "dense-copy"],
        "sparse_text": ["sparse"],
        "silent": ["silent", "silent-offset"],
        "clipped": ["clipped", "clipped-then-quiet"],
        "duplicate": ["dense-copy"],
        "shared_audio": ["leaked"],
        "shared_speaker": ["known-voice"],
    }
    assert {card.id for card in cards_of(shown)} >= {one["id"] for one in shown.findings["flagged"]}
    findings = shown.findings
    assert (findings["samples"], findings["hours"] * 3600) == (32, pytest.approx(35))
    assert findings["hours_by"]["lang"] == pytest.approx({"en": 15 / 3600, "de": 5 / 3600})
    assert findings["shared_speakers"] == ["ann"]
    assert (sum(findings["durations"]["counts"]), findings["characters_a_second"]["median"]) == (32, 15)


def test_relabel_drops_the_findings_as_the_manual_says(faulty, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(faulty, tmp_path / "copy"))
    manual = (ROOT / "docs/data/inspect-and-change-a-set.md").read_text()
    for line in re.search(r"```bash\n(.*?)```", manual, re.DOTALL)[1].splitlines():
        command, _, file = line.partition(" > ")
        assert not app(shlex.split(command)[1:], standalone_mode=False)
        if file:
            (tmp_path / "copy" / file).write_text(capsys.readouterr().out)
    kept = [one["id"] for one in ShardSet("shards/clean")]
    assert len(kept) == 22 and all(name.startswith("good") for name in kept)
    assert (tmp_path / "copy/train.html").read_text() == show("shards/train", "shards/dev").html
    assert not flagged(show("shards/clean", "shards/dev"))


def test_relabel_drops_plain_ids_and_refuses_other_json(faulty, tmp_path):
    command = ["relabel", str(faulty / "shards/dev"), str(tmp_path / "out"), "--drop"]
    with pytest.raises(ValueError, match=r"ids\.json is not what"):
        app([*command, str(put(tmp_path / "ids.json", '["a"]'))], standalone_mode=False)
    app([*command, str(put(tmp_path / "ids.txt", "a\n"))], standalone_mode=False)
    assert [one["id"] for one in ShardSet(tmp_path / "out")] == ["b"]


def with_crc_of(data, other):
    """`data` with other last four bytes, which give it the CRC of `other`. A CRC is linear in the bits."""
    basis, head = [], data[:-4]
    zero = zlib.crc32(head + bytes(4))

    def reduced(crc, tail):
        for known_crc, known_tail in basis:
            if crc ^ known_crc < crc:
                crc, tail = crc ^ known_crc, tail ^ known_tail
        return crc, tail

    for bit in range(32):
        basis.append(reduced(zlib.crc32(head + (1 << bit).to_bytes(4, "little")) ^ zero, 1 << bit))
    return head + reduced(zlib.crc32(other) ^ zero, 0)[1].to_bytes(4, "little")


@pytest.mark.parametrize("seconds", [0.5, 40])
def test_files_that_only_have_the_same_size_and_crc_are_not_accused(tmp_path, seconds):
    first = encoded(signal("a", seconds))
    files = {"a": first, "b": with_crc_of(encoded(signal("b", seconds)), first), "copy": first}
    assert zlib.crc32(files["b"]) == zlib.crc32(first)
    for name, data in files.items():
        row = {"id": name, "audio": put(tmp_path / f"{name}.wav", data).name}
        streamload.index(put(tmp_path / f"{name}.jsonl", [row]), tmp_path / name, jobs=1)
    assert not flagged(show(Mix([tmp_path / "a", tmp_path / "b"]))) and not flagged(
        show(tmp_path / "a", tmp_path / "b")
    )
    assert flagged(show(tmp_path / "a", tmp_path / "copy")) == {"shared_audio": ["a"]}


def test_segments_of_one_recording_are_shared_only_where_they_overlap(tmp_path):
    shutil.copy(write_recording(tmp_path / "train.wav", 40), tmp_path / "test.wav")
    for name, starts in (("train", [0, 4, 8, 30]), ("test", [11.9, 31])):
        rows = [{"id": f"at{at}", "audio": f"{name}.wav", "offset": at, "duration": 4} for at in starts]
        streamload.index(put(tmp_path / "m.jsonl", rows), tmp_path / name, jobs=1)
    assert flagged(show(tmp_path / "train", tmp_path / "test")) == {"shared_audio": ["at30"]}


@pytest.mark.parametrize("kind", ["files", "segments", "parquet"])
def test_an_indexed_set_plays_each_samples_own_audio(tmp_path, kind):
    seconds = lengths(10)
    streamload.index(corpus_of_kind(kind, tmp_path / "corpus", seconds), tmp_path / "set", jobs=1)
    shown = cards_of(show(tmp_path / "set"))
    assert len({card.id for card in shown}) >= 8
    for card in shown:
        assert np.array_equal(card.sounds["audio"], signal(card.id, seconds[int(card.id[-4:])]))


def test_every_field_is_shown_also_of_a_derived_set_on_a_server(fielded, tmp_path):
    shutil.copytree(fielded, tmp_path / "whole")
    streamload.relabel(tmp_path / "whole", tmp_path / "part", lambda one: one if one["id"] < "u016" else None)
    with web_server(tmp_path) as server:
        shown = show(server.url.replace("//", "//ann:secret@") + "/part")
    assert "secret" not in shown.html + json.dumps(shown.findings)
    assert flagged(shown)["no_audio"] == ["u000", "u005", "u010", "u015"]
    for card in cards_of(shown):
        fields = expected(card.id)
        assert card.sounds.keys() == fields.keys() - {"codes", "f0", "voice"}
        assert all(np.array_equal(sound, fields[name]) for name, sound in card.sounds.items())
        assert card.pictures["codes"].shape == fields["codes"].shape
        assert len(card.pictures["f0"]) == len(fields["f0"]) and f"{fields['voice'][0]:.6g}" in card.text


def test_sets_without_audio_and_a_mix_of_them(tmp_path):
    features = converted(tmp_path / "features", [sample("a"), sample("b")], features="fbank", audio="none")
    codes = np.arange(75 * 40 * 2).reshape(-1, 2)
    tokens = converted(tmp_path / "tokens", [{"id": name, "codes": Array(codes, rate=75)} for name in "cd"])
    shown = show(Mix([features, tokens]))
    assert {card.id: [*card.sounds, *card.pictures] for card in cards_of(shown)} == {
        "a": ["features"], "b": ["features"], "c": ["codes"], "d": ["codes"],
    }  # fmt: skip
    assert [(one["check"], one["set"]) for one in shown.findings["flagged"]] == [("duplicate", str(tokens))]
    assert shown.findings["checks"]["silent"]["judged"] == 0


def test_arrays_that_are_not_in_time_may_repeat(tmp_path):
    shown = show(converted(tmp_path, [{"id": name, "text": "yes", "tokens": Array(np.arange(3))} for name in "ab"]))
    assert not flagged(shown) and all("0 1 2" in card.text for card in cards_of(shown))


def test_turns_are_drawn_in_their_parts_time_and_a_silent_pause_is_no_fault(tmp_path):
    audio = signal("meeting", 90)
    audio[: 60 * RATE] = 0
    put(tmp_path / "m.wav", audio)
    put(tmp_path / "m.rttm", "SPEAKER m 1 63 15 <NA> <NA> ann <NA> <NA>\nSPEAKER m 1 80 5 <NA> <NA> bob <NA> <NA>\n")
    streamload.convert(tmp_path / "m.rttm", tmp_path / "set", jobs=1)
    shown = show(tmp_path / "set")
    assert not flagged(shown) and 'style="left:10.00%;width:50.00%"' in shown.html
    assert shown.findings["hours_by"]["speaker"] == pytest.approx({"ann": 15 / 3600, "bob": 5 / 3600})
    (card,) = (card for card in cards_of(shown) if "ann bob" in card.text)
    assert np.array_equal(card.sounds["audio"], audio[60 * RATE :])


def test_little_is_read_of_a_long_sample_and_a_silent_start_is_no_fault(tmp_path):
    audio = signal("talk", 400)
    audio[: 100 * RATE] = 0
    converted(tmp_path / "set", [sample("talk", audio)], audio="wav")
    with web_server(tmp_path) as server:
        shown = show(f"{server.url}/set")
        assert 0 < server.sent < 2 * len(audio) / 4
    assert not flagged(shown) and shown.findings["checks"]["silent"]["judged"] == 1
    assert len(cards_of(shown)[0].sounds["audio"]) == 30 * RATE


def test_a_large_set_is_sampled_and_says_so(shards, monkeypatch):
    monkeypatch.setattr(page, "Limits", lambda: scan.Limits(scanned=50, decoded=10))
    shown = show(shards)
    scanned = shown.findings["scanned"]["samples"]
    assert 50 <= scanned < 200 and f"{scanned} of 200 samples" in shown.html and "each of 10 samples" in shown.html
    assert show(shards, check_all=True).findings["checks"]["silent"]["judged"] == 200


def test_a_page_is_still_made_when_time_runs_out(shards, monkeypatch):
    monkeypatch.setattr(page, "Limits", lambda: scan.Limits(seconds=0))
    shown = show(shards)
    assert shown.findings["scanned"]["shards"] == shown.findings["checks"]["silent"]["judged"] == 1
    assert len(cards_of(shown)) == 1


def test_a_page_stays_under_20_mb(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, (5, 96000 * 21)).astype(np.float32)
    rows = [{"id": str(n), "audio": Audio(one, rate=96000), "note": "<" * 1_000_000} for n, one in enumerate(noise)]
    shown = show(converted(tmp_path / "set", rows, audio="wav"))
    shown.save(tmp_path / "page.html")
    assert 10e6 < (tmp_path / "page.html").stat().st_size < 20e6 and shown.html.count(" s shown") == 5


def test_damage_is_reported_and_the_rest_is_shown(tmp_path, monkeypatch):
    streamload.index(corpus_of_kind("files", tmp_path, lengths(6)), tmp_path / "set", jobs=1)
    (tmp_path / "files0002.flac").unlink()
    other = converted(tmp_path / "other", [sample("a")])
    (other / "shard-000000.idx").write_bytes(b"")
    shown = show(Mix([tmp_path / "set", other]))
    assert flagged(shown)["unreadable"] == ["files0002"] and "files0002.flac" in shown.html
    assert "shard-000000.idx is damaged" in shown.html
    with pytest.raises(streamload.DataError, match="is damaged"):
        show(other)

    monkeypatch.setattr(cards, "_MOST_BYTES_UNSEEKABLE", 100)
    shown = show(tmp_path / "set")
    assert "without a seek table" in shown.html and shown.findings["checks"]["silent"]["judged"] == 0


def test_chinese_among_english_is_not_called_sparse(tmp_path):
    texts = dict.fromkeys("abc", TEXT * 4) | {"zh": "这是一个好消息", "lost": "好"}
    rows = [sample(name, signal(name, 4), text) for name, text in texts.items()]
    assert flagged(show(converted(tmp_path, rows))) == {"sparse_text": ["lost"]}


def test_a_small_sets_plot_has_its_true_median_and_each_sample_in_its_own_bar(tmp_path):
    rows = [sample(str(seconds), signal("a", seconds)) for seconds in (0.3, 1)]
    plot = show(converted(tmp_path, rows)).findings["durations"]
    assert plot["median"] == pytest.approx(0.65)
    assert np.flatnonzero(plot["counts"]) * plot["step"] == pytest.approx([0.3, 1])


def test_the_command_says_what_it_could_not_judge(faulty, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(page, "Limits", lambda: scan.Limits(compared=0))
    train = shutil.copytree(faulty / "shards/train", tmp_path / "train")
    damaged = shutil.copytree(train, tmp_path / "damaged")
    (damaged / "shard-000000.idx").write_bytes(b"")
    command = ["inspect", train, "--against", damaged, "--html", tmp_path / "page.html"]
    assert not app(list(map(str, command)), standalone_mode=False)
    said = capsys.readouterr().out
    assert re.search(r"shared_audio +0 of 32, and \d+ suspects were not compared", said)
    assert "shard-000000.idx is damaged" in said
