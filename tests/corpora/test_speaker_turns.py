import pytest
from support.formats import holds, noise, put, read, sound

from streamload.errors import DataError


def rttm(*turns):
    return "".join(f"SPEAKER {uri} 1 {start} {length} <NA> <NA> {who} <NA> <NA>\n" for uri, start, length, who in turns)


@pytest.fixture
def meetings(tmp_path):
    put(tmp_path / "audio/a.wav", noise(0, 2))
    put(tmp_path / "audio/b.Mix-Headset.flac", noise(1, 1))
    turns = rttm(("a", 1.1, 0.1, "y"), ("a", 0.1, 0.2, "x"), ("a", 0.2, 0, "z"))
    put(tmp_path / "all.rttm", f";; comment\nSPKR-INFO a 1 <NA> <NA> <NA> unknown x <NA>\n{turns}")
    return tmp_path


def test_without_a_uem_a_recording_is_one_record(meetings):
    (record,) = read(meetings)
    assert (record.id, record.recording, record.turns) == ("a", "a", [(0.1, 0.3, "x"), (1.1, 1.2, "y")])
    assert holds(record, noise(0, 2))
    assert read(meetings / "audio", rttm=str(meetings / "all.rttm")) == [record]


def test_regions(meetings):
    put(meetings / "all.uem", "a 1 1.5 2\r\na NA 0.25 0.75\r\na\t1\t0.5\t1.15\r\nb 1 0 1\r\n".encode("utf-16"))
    first, second, other = records = read(meetings / "all.rttm")
    assert [(r.id, r.recording) for r in records] == [("a@0.25-1.15", "a"), ("a@1.5-2", "a"), ("b", "b")]
    assert (first.turns, second.turns, other.turns) == ([(0.1, 0.3, "x"), (1.1, 1.2, "y")], [], [])
    assert holds(first, noise(0, 2)[4000:18400]) and holds(other, noise(1, 1))


def test_a_kaldi_directory_names_the_audio(meetings):
    put(meetings / "data/wav.scp", f"a {meetings}/audio/b.Mix-Headset.flac\n")
    assert holds(read(meetings / "data", rttm=str(meetings / "all.rttm"))[0], noise(1, 1))


def test_faults(meetings):
    put(meetings / "again/b.wav", noise(0))
    put(meetings / "more/b.wav", noise(0))
    put(meetings / "all.rttm", rttm(("a", "soon", 1, "x"), ("b", 0, 1, "x"), ("c", 0, 1, "x"), ("d", 0, 1, "x")))
    put(meetings / "all.uem", "a 1 0 1\nb 1 0 1\nc 1 0 1\n")
    causes = ["all.rttm:1", "could be", "no audio named 'c'", "no annotated region"]
    assert all(cause in record.problem for record, cause in zip(read(meetings), causes, strict=True))
    with pytest.raises(DataError, match="no SPEAKER lines"):
        read(put(meetings / "all.rttm", ""))
    with pytest.raises(DataError, match=r"all.rttm:1: 'My meetings' is not an RTTM line"):
        read(put(meetings / "all.rttm", "My meetings\n"))


def test_real_meetings(samples):
    first, second = read(samples / "meetings")
    assert (first.id, second.id, first.turns[0]) == ("dev00", "dev01", (1.44, 13.312, "MEE009"))
    assert len(sound(first).samples) == 30 * 16000
