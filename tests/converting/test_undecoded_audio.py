"""Files that would lose audio are refused, and sound files that resemble them are not."""

import io
import subprocess

import numpy as np
import pytest
import soundfile
from support.formats import pack, put

import streamload
from streamload import DataError
from streamload.audio.codecs.headers import flac_frame_number, ogg_page, seal_ogg_page

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = {"opus": ("OGG", "OPUS"), "ogg": ("OGG", "VORBIS"), "sph": ("NIST", None)}


def sound(suffix, seconds=1.0, rate=16000):
    file, (format, subtype) = io.BytesIO(), FORMATS.get(suffix, (suffix.upper(), None))
    soundfile.write(file, np.random.default_rng(0).normal(0, 0.1, int(seconds * rate)), rate, subtype, format=format)
    return file.getvalue()


def convert(folder, data):
    return streamload.convert([{"audio": data}], folder / "set", jobs=1, overwrite=True)


def seconds(folder, data):
    return convert(folder, data).hours * 3600


@pytest.mark.parametrize("suffix", ["mp3", "wav", "ogg", "opus", "aiff", "au", "caf", "rf64", "sph"])
def test_joined_files_are_bad_samples(tmp_path, suffix):
    assert seconds(tmp_path, sound(suffix)) == pytest.approx(1)
    with pytest.raises(DataError, match="several files joined"):
        convert(tmp_path, sound(suffix) + sound(suffix, 0.5))


def test_index_skips_joined_files_in_folders_and_tars(tmp_path):
    files = {"a.opus": sound("opus") * 2, "b.wav": sound("wav")}
    for name, data in files.items():
        put(tmp_path / "corpus" / name, data)
    for number, source in enumerate([tmp_path / "corpus", pack(tmp_path / "a.tar", files)]):
        summary = streamload.index(source, tmp_path / str(number), on_error="skip", jobs=1)
        assert (summary.samples, summary.skipped) == (1, 1)


@pytest.mark.parametrize("suffix", ["mp3", "wav", "ogg", "opus"])
def test_the_advised_command_keeps_all_parts(tmp_path, ffmpeg, suffix):
    joined = put(tmp_path / f"a.{suffix}", sound(suffix) + sound(suffix, 2))
    with pytest.raises(DataError) as error:
        convert(tmp_path, joined)
    options = str(error.value).partition("ffmpeg ")[2].partition("-i IN")[0].split()
    subprocess.run([ffmpeg, "-v", "quiet", *options, "-i", joined, tmp_path / "a.flac"], check=True)
    assert seconds(tmp_path, tmp_path / "a.flac") == pytest.approx(3, abs=0.2)


def test_mp3_without_a_length_tag_may_be_joined_at_one_rate(tmp_path):
    def untagged(rate):
        data = sound("mp3", rate=rate)
        return data[data.index(data[:2], 100) :]

    assert seconds(tmp_path, untagged(16000) * 2) == pytest.approx(2, abs=0.3)
    with pytest.raises(DataError, match="changes its rate"):
        convert(tmp_path, untagged(16000) + untagged(44100))


@pytest.mark.parametrize("suffix", ["wav", "mp3"])
def test_tags_and_padding_after_the_audio_are_no_more_audio(tmp_path, suffix):
    picture = np.random.default_rng(1).bytes(8192)
    tails = [b"TAG" + bytes(125), bytes(9000), b"APETAGEX" + picture, b"ID3\4\0\0\0\0\x40\0" + picture]
    if suffix == "wav":
        tails += [b"note\3\0\0\0abc\0LIST\0\x20\0\0" + picture, sound("wav", 0)]
    for tail in tails:
        assert seconds(tmp_path, sound(suffix) + tail) == pytest.approx(1)


@pytest.mark.parametrize("suffix", ["wav", "opus"])
def test_samples_beyond_the_stated_size_draw_a_warning(tmp_path, suffix):
    with pytest.warns(UserWarning, match="bytes follow the length that its header states"):
        convert(tmp_path, sound(suffix, 3) + sound("wav", 0.3)[44:])


@pytest.mark.parametrize("suffix", ["ogg", "opus"])
def test_an_ogg_file_that_is_cut_between_pages(tmp_path, suffix):
    data = sound(suffix, 4.2)
    with pytest.raises(DataError, match="cut short"):
        convert(tmp_path, data[: data.rindex(b"OggS")])


def written(ffmpeg, folder, name, *options):
    subprocess.run(
        [ffmpeg, "-v", "quiet", "-i", put(folder / "a.wav", sound("wav", 4)), *options, folder / name], check=True
    )
    return (folder / name).read_bytes()


def test_flac_in_ogg_that_is_cut_between_pages(tmp_path, ffmpeg):
    data = written(ffmpeg, tmp_path, "a.oga")
    with pytest.raises(DataError, match="cut short"):
        convert(tmp_path, data[: data.rindex(b"OggS")])


def test_webm_that_is_cut_or_joined(tmp_path, ffmpeg):
    data, live = written(ffmpeg, tmp_path, "a.webm"), written(ffmpeg, tmp_path, "b.webm", "-live", "1")
    assert [seconds(tmp_path, data), seconds(tmp_path, live)] == pytest.approx([4, 4], abs=0.03)
    with pytest.raises(DataError, match="cut short"):
        convert(tmp_path, data[: len(data) // 2])
    with pytest.raises(DataError, match="several files joined"):
        convert(tmp_path, live * 2)


def test_an_ogg_file_that_only_lacks_its_end_mark_draws_a_warning(tmp_path):
    data = sound("ogg", 2.3)
    at = data.rindex(b"OggS")
    page = bytearray(data[at : ogg_page(data, at).end])
    page[5] = 0
    with pytest.warns(UserWarning, match="no end mark"):
        assert seconds(tmp_path, data[:at] + seal_ogg_page(page)) == pytest.approx(2.3, abs=0.03)


def test_flac_whose_samples_look_like_two_headers_of_another_format(tmp_path):
    samples = np.random.default_rng(0).integers(-32768, 32768, 8192).astype(np.int16)  # which FLAC stores verbatim
    for at, number in ((1000, 44), (5000, 59)):
        candidates = (bytes([0xFF, 0xF9, 0x19, 0x96, number, crc]) for crc in range(256))
        header = next(one for one in candidates if flac_frame_number(one + bytes(10)) is not None)
        samples[at : at + 3] = np.frombuffer(header, ">i2")
    soundfile.write(tmp_path / "a.flac", samples, 16000)
    assert header in (tmp_path / "a.flac").read_bytes()
    assert seconds(tmp_path, tmp_path / "a.flac") == pytest.approx(0.512)
