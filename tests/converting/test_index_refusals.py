"""What no range serves is refused with its cause, and with a `convert` command that works."""

import gzip
import shlex
import subprocess

import lhotse
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from support.formats import RATE, encoded, noise, pack, put

import streamload
from streamload import Audio, DataError, ShardSet
from streamload.cli import main


def cut(folder):
    return lhotse.Recording.from_file(put(folder / "a.wav", noise(0, 1))).to_cut()


def cuts(folder, one):
    lhotse.CutSet.from_cuts([one]).to_file(folder / "cuts.jsonl")
    return folder / "cuts.jsonl", {}


def zstd_pages(folder):
    pq.write_table(pa.table({"audio": [encoded(noise(0))], "it's": ["a"]}), folder / "a.parquet", compression="zstd")
    return folder / "*.parquet", {"text_column": "it's", "shuffle": False}


def command(folder):
    put(folder / "wav.scp", f"a touch {shlex.quote(str(folder / 'ran'))}; cat {shlex.quote(str(folder))}/a.wav |\n")
    put(folder / "a.wav", noise(0))
    return folder, {}


def m4a(folder, name="a.m4a"):
    source = put(folder / "a.wav", noise(0))
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, "-f", "ipod", folder / name], check=True)
    return put(folder / "m.jsonl", [{"wav": name, "codes": [1]}]), {"fields": ["the_codes=codes,dtype=int16"]}


def m4a_by_another_name(folder):
    return m4a(folder, "b.mp3")


def m4a_in_a_tar(folder):
    m4a(folder)
    return pack(folder / "a.tar", {"a.m4a": (folder / "a.m4a").read_bytes()}), {"on_error": "stop"}


def compressed_tars(folder):
    plain = pack(folder / "a.tar", {"a.wav": encoded(noise(0))})
    zipped = gzip.compress(pack(folder / "b.tar", {"b.wav": encoded(noise(1))}).read_bytes())
    return [plain, put(folder / "b.tar.gz", zipped)], {}


def mixture(folder):
    return cuts(folder, cut(folder).mix(cut(folder), snr=10))


def effect(folder):
    return cuts(folder, cut(folder).perturb_speed(1.1))


def channel(folder, number=1):
    put(folder / "a.wav", noise(0, channels=2))
    return put(folder / "m.txt", f"a.wav|{number}|words\n"), {
        "columns": ["audio", "side", "text"],
        "channel_column": "side",
    }


def first_channel(folder):
    return channel(folder, 0)


def file_for_each_channel(folder):
    return put(folder / "m.jsonl", [{"wav": [put(folder / f"{n}.wav", noise(n)).name for n in range(2)]}]), {}


def long_adpcm(folder):
    soundfile.write(folder / "a.wav", noise(0, 140), RATE, "IMA_ADPCM")
    return put(folder / "m.jsonl", [{"wav": "a.wav", "offset": 100, "duration": 1}]), {}


CAUSES = {
    zstd_pages: "zstd",
    command: "shell command",
    m4a: "only ffmpeg",
    m4a_by_another_name: "only ffmpeg",
    m4a_in_a_tar: "m4a",
    compressed_tars: "compressed",
    mixture: "mixture",
    effect: "effect 'speed'",
    channel: "only some channels",
    first_channel: "only some channels",
    file_for_each_channel: "several files",
    long_adpcm: "only from its start",
}
FOUND_BY_DECODING = (m4a_by_another_name, m4a_in_a_tar, first_channel, long_adpcm)


@pytest.mark.parametrize("make", CAUSES)
def test_the_advised_command_converts_what_is_refused(tmp_path, make, request):
    if "m4a" in make.__name__:
        request.getfixturevalue("ffmpeg")
    (folder := tmp_path / "Ann's $corpus; 1").mkdir()
    (source, options), out = make(folder), tmp_path / "the set"
    with pytest.raises(DataError, match=CAUSES[make]) as refusal:
        streamload.index(source, out, **{"on_error": "skip", "jobs": 1} | options)
    assert not (folder / "ran").exists() and (make in FOUND_BY_DECODING or not out.exists())

    advice = str(refusal.value).splitlines()[-1]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {advice}"], text=True).splitlines()
    assert words[:2] == ["streamload", "convert"]
    with pytest.raises(SystemExit) as done:
        main(words[1:])
    assert done.value.code == 0 and len(ShardSet(out)) == (2 if make is compressed_tars else 1)
    assert not (out / "skipped.jsonl").exists()


def test_samples_in_memory_are_refused_at_the_first(tmp_path):
    samples = ({"id": str(n), "audio": Audio(noise(n)[:, 0], rate=RATE)} for n in range(3))
    with pytest.raises(DataError, match=r"in memory.*streamload\.convert"):
        streamload.index(samples, tmp_path / "out")
    assert len(list(samples)) == 2


def test_a_dry_run_refuses_too_and_no_secret_is_shown(tmp_path):
    source = put(tmp_path / "m.jsonl", [{"wav": "memory://corpus/a.wav?signature=secret"}])
    with pytest.raises(DataError, match=r"has a query.*--storage-options") as refusal:
        streamload.index(source, tmp_path / "out", dry_run=True, storage_options={"headers": {"Key": "secret"}})
    assert "secret" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_damaged_file_is_skipped_and_not_refused(tmp_path):
    put(tmp_path / "corpus/a.wav", noise(0))
    put(tmp_path / "corpus/b.m4a", b"junk" * 99)
    assert streamload.index(tmp_path / "corpus", tmp_path / "out", on_error="skip", jobs=1).skipped == 1


def test_only_tars_can_be_listed(tmp_path):
    manifests = [put(tmp_path / f"{name}.jsonl", [{"wav": "a.wav"}]) for name in "ab"]
    with pytest.raises(DataError, match=r"a\.jsonl is no tar.*merge"):
        streamload.index(manifests, tmp_path / "out")
