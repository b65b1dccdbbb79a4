"""`--field` on each format. The files are written by those formats' own libraries."""

import json
import warnings

import numpy as np
import pytest
import webdataset
from support.fields import assert_same, unpadded
from support.formats import RATE, encoded, noise, pack, put
from support.processes import cli
from support.sets import loader

import streamload
from streamload import DataError

WANTED = {
    f"u{n}": {
        "audio": noise(n, 0.4)[:, 0],
        "clean": noise(10 + n, 0.4)[:, 0],
        "codes": np.arange(40, dtype=np.int16).reshape(20, 2) * n,
        "units": np.arange(10) + n,
    }
    for n in range(3)
}


def converted(source, out, *fields, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the audio or arrays")
        streamload.convert(source, out, fields=fields, jobs=1, **options)
    return unpadded(loader(out))


def only(*names):
    return {key: {name: fields[name] for name in names} for key, fields in WANTED.items()}


@pytest.fixture
def files(tmp_path):
    for key, fields in WANTED.items():
        put(tmp_path / f"{key}.wav", fields["audio"])
        put(tmp_path / f"clean/{key}.flac", fields["clean"])
        np.save(tmp_path / f"{key}.npy", fields["codes"])
    return tmp_path


def rows():
    return [
        {
            "id": key,
            "wav": f"{key}.wav",
            "target": f"clean/{key}.flac",
            "dac": f"{key}.npy",
            "units": f["units"].tolist(),
        }
        for key, f in WANTED.items()
    ]


def test_paths_and_lists_in_json_lines(files):
    source = put(files / "m.jsonl", rows())
    done = cli(
        "convert", source, files / "out", "--field", "clean=target", "--field", "codes=dac,rate=50", "--field=units"
    )
    assert "clean (3 samples), codes (3 samples), units (3 samples)" in done.stdout and "warning" not in done.stderr
    (batch,) = loader(files / "out")
    assert_same(unpadded([batch]), WANTED)
    assert batch["meta"] == [{}] * 3


def test_files_that_were_not_named_draw_a_warning_and_a_wrong_name_an_error(files):
    source = put(files / "m.jsonl", rows())
    assert "under dac, target are not stored" in cli("convert", source, files / "plain").stderr
    with pytest.raises(DataError, match=r"no sample has anything under 'clean'.* dac, target"):
        streamload.convert(source, files / "out", fields=["clean"])
    with pytest.raises(DataError, match=r"m\.jsonl:1.* lasts 0\.2 s and audio 0\.4 s"):
        streamload.convert(source, files / "out", fields=["dac,rate=100"])
    with pytest.raises(DataError, match="is audio, and rate= and dtype= are for arrays"):
        streamload.convert(source, files / "out", fields=["target,rate=100"])


@pytest.mark.parametrize(
    "text", ["audio=wav", "x,rate=0", "x,rat=5", "x,dtype=str", "x,dtype=no", "1x", "x,rate=5,unaligned"]
)
def test_a_malformed_option_is_refused(text, tmp_path):
    with pytest.raises(ValueError, match=r"--field .*It reads NAME\[=SOURCE\]"):
        streamload.convert("absent.jsonl", tmp_path, fields=[text])


def test_lists_take_a_dtype_but_lose_no_value(files):
    source = put(files / "m.jsonl", [{"f0": [0, 0]}, {"f0": [0.5, 300]}, {"f0": [1.5]}, {"f0": None, "wav": "u0.wav"}])
    with pytest.raises(DataError, match=r"m\.jsonl:1.*--field f0,dtype=float32"):
        converted(source, files / "out", "f0")
    with pytest.raises(DataError, match=r"m\.jsonl:2.*int16 cannot"):
        converted(source, files / "out", "f0,dtype=int16")
    found = converted(source, files / "out", "f0,dtype=float32")
    assert_same(found["m.jsonl:2"], {"f0": np.float32([0.5, 300])})
    assert found["u0.wav"].keys() == {"audio"}


def test_a_segment_cuts_aligned_audio_only(files):
    row = {"id": "a", "wav": "u0.wav", "offset": 0.1, "duration": 0.2, "clean": "clean/u0.flac", "prompt": "u1.wav"}
    found = converted(put(files / "m.jsonl", [row]), files / "out", "clean", "prompt,unaligned")
    wanted = {name: WANTED["u0"][name][1600:4800] for name in ("audio", "clean")}
    assert_same(found["a"], wanted | {"prompt": WANTED["u1"]["audio"]})


@pytest.mark.parametrize("cell", [" ".join, ",".join, lambda words: f"[{', '.join(words)}]"])
def test_a_table_without_main_audio(files, cell):
    lines = [f'{key};clean/{key}.flac;"{cell(list(map(str, f["units"])))}"' for key, f in WANTED.items()]
    source = put(files / "m.csv", "\n".join(["Exported in March", "ID;Clean Path;Units", *lines]))
    assert_same(converted(source, files / "out", "clean=clean_path", "units,rate=25"), only("clean", "units"))


def test_a_file_of_frame_labels(files):
    source = put(files / "m.jsonl", [{"id": key, "wav": f"{key}.wav"} for key in WANTED])
    lines, option = (
        [" ".join(map(str, fields["units"])) for fields in WANTED.values()],
        f"units=@{files}/a,b.km,rate=25",
    )
    put(files / "a,b.km", "\r\n".join(lines).encode("utf-16"))
    assert_same(converted(source, files / "out", option), only("audio", "units"))
    for changed, message in [
        (lines[:2], r"no line for row 3 \(.*m\.jsonl:3"),
        (["units", *lines], r"km:4: there are more lines than the 3 rows"),
    ]:
        put(files / "a,b.km", "\n".join(changed))
        with pytest.raises(DataError, match=message):
            converted(source, files / "bad", option, on_error="skip")
    with pytest.raises(DataError, match="no order of rows"):
        converted(files / "clean", files / "bad", option)


def test_parquet(files):
    import datasets

    def embedded(name):
        return [{"bytes": encoded(fields[name]), "path": "gone.wav"} for fields in WANTED.values()]

    columns = {"id": list(WANTED), "noisy": embedded("audio"), "clean": [*embedded("clean")[:2], None]}
    columns |= {name: [fields[name] for fields in WANTED.values()] for name in ("codes", "units")}
    columns |= {"dac": [f"{key}.npy" for key in WANTED], "f0": [np.float32([np.nan, 0.1])] * 3}
    table = datasets.Dataset.from_dict(columns).cast_column("codes", datasets.Array2D((None, 2), "int16"))
    for name in ("noisy", "clean"):
        table = table.cast_column(name, datasets.Audio(decode=False))
    table.to_parquet(files / "a.parquet", batch_size=2)
    wanted = {key: fields | {"dac": fields["codes"], "f0": columns["f0"][0]} for key, fields in WANTED.items()}
    del wanted["u2"]["clean"]
    assert_same(converted(files / "a.parquet", files / "out", "clean", "codes,rate=50", "units", "dac", "f0"), wanted)
    with pytest.warns(UserWarning, match="under clean, dac are not stored"):
        streamload.convert(files / "a.parquet", files / "plain", audio_column="noisy")


def write_tar(path, **suffixes):
    with webdataset.TarWriter(str(path)) as sink:
        for key, fields in WANTED.items():
            members = {s: fields[name] if s.endswith("npy") else encoded(fields[name]) for name, s in suffixes.items()}
            sink.write({"__key__": key, "json": {"text": key, "units": fields["units"].tolist()}, **members})
    return path


@pytest.mark.parametrize("make", [streamload.convert, streamload.index])
@pytest.mark.parametrize(
    ("suffixes", "options"),
    [
        (("noisy.wav", "clean.wav", "npy"), {"audio_column": "noisy.wav", "fields": ["clean", "codes=npy,rate=50"]}),
        (("wav", "ref1.wav", "dac.npy"), {"fields": ["clean=REF1.wav", "codes=dac"]}),
    ],
)
def test_tar_members(tmp_path, make, suffixes, options):
    make(write_tar(tmp_path / "a.tar", **dict(zip(("audio", "clean", "codes"), suffixes))), tmp_path / "out", **options)
    (batch,) = loader(tmp_path / "out")
    assert_same(unpadded([batch]), only("audio", "clean", "codes"))
    assert batch["text"] == batch["id"]


def test_pairs_in_a_tar_are_never_taken_for_unrelated_samples(tmp_path):
    members = {
        f"{key}.{name}.wav": encoded(f[of])
        for key, f in WANTED.items()
        for name, of in (("noisy", "audio"), ("clean", "clean"))
    }
    tar = pack(tmp_path / "a.tar", members)
    advice = "with --audio-column noisy.wav --field clean; if each .* with --audio-column wav"
    with pytest.raises(DataError, match=advice):
        streamload.convert(tar, tmp_path / "out")
    with pytest.warns(UserWarning, match="taken as separate samples"):  # a loader has no options to settle it
        assert sum(len(batch["id"]) for batch in loader(tar)) == 6
    assert_same(converted(tar, tmp_path / "pairs", "clean", audio_column="noisy.wav"), only("audio", "clean"))
    assert converted(tar, tmp_path / "both", "clean", "noisy")["u0"].keys() == {"clean", "noisy"}
    assert len(converted(tar, tmp_path / "apart", audio_column="wav")) == 6
    with pytest.raises(DataError, match="with --field ref; if"):
        streamload.convert(write_tar(tmp_path / "b.tar", audio="wav", clean="ref.wav"), tmp_path / "out")


def test_keys_with_dots_stay_samples_of_their_own(tmp_path):
    wav = encoded(noise(0))
    members = {"talk.part1.wav": wav, "talk.part2.wav": wav, "a_sp0.9.wav": wav}
    assert len(converted(pack(tmp_path / "a.tar", members), tmp_path / "a")) == 3
    members = {f"ann.{word}.{s}": data for word in ("yes", "no") for s, data in (("wav", wav), ("txt", b"t"))}
    assert converted(pack(tmp_path / "b.tar", members), tmp_path / "b").keys() == {"ann.yes", "ann.no"}


def test_a_tar_of_arrays_alone(tmp_path):
    tar = write_tar(tmp_path / "a.tar", codes="npy")
    assert_same(converted(tar, tmp_path / "out", "codes=npy,rate=50", "units"), only("codes", "units"))
    with pytest.raises(DataError, match="only `convert` can store it"):
        streamload.index(tar, tmp_path / "index", fields=["codes=npy", "units"])
    with pytest.warns(UserWarning, match=r"under dac\.npy are not stored"):
        streamload.index(write_tar(tmp_path / "b.tar", audio="wav", codes="dac.npy"), tmp_path / "index")


def test_kaldi_files(files):
    import kaldiio

    put(files / "wav.scp", "".join(f"r{key} {key}.wav\n" for key in WANTED))
    put(files / "spk1.scp", "".join(f"r{key} clean/{key}.flac\n" for key in WANTED))
    put(files / "segments", "".join(f"{key} r{key} 0.1 0.3\n" for key in WANTED))
    put(files / "token", "u0 1 2 3\nu2 [ 4 ]\n")
    stored = {"xvector": np.float32([0.1, 0.2]), "ali": np.arange(20, dtype=np.int32), "bn": np.eye(20)}
    for name, array in stored.items():
        kaldiio.save_ark(str(files / f"{name}.ark"), dict.fromkeys(WANTED, array), scp=str(files / f"{name}.scp"))
    fields = "clean=spk1.scp", "token", "xvector=xvector.scp", "ali=ali.scp,rate=100", "bn=bn.scp,rate=100"
    wanted = {key: {name: f[name][1600:4800] for name in ("audio", "clean")} | stored for key, f in WANTED.items()}
    wanted["u0"]["token"], wanted["u2"]["token"] = np.array([1, 2, 3]), np.array([4])
    assert_same(converted(files, files / "out", *fields), wanted)
    with pytest.warns(UserWarning, match=r"ali\.scp, bn\.scp, spk1\.scp, xvector\.scp"):
        streamload.convert(files, files / "plain")


@pytest.fixture
def cuts(tmp_path):
    from lhotse import CutSet, Recording
    from lhotse.features.io import LilcomChunkyWriter, NumpyFilesWriter

    cut = Recording.from_file(put(tmp_path / "noisy.wav", noise(0, 12))).to_cut()
    cut.target = Recording.from_file(put(tmp_path / "target.flac", noise(1, 12, 2)))
    cut.target_channel_selector = [1]
    cut.context = Recording.from_file(put(tmp_path / "context.wav", noise(2, 0.3)))
    cut.context_unaligned = True
    rng = np.random.default_rng(0)
    with NumpyFilesWriter(tmp_path / "arrays") as npy, LilcomChunkyWriter(tmp_path / "chunks") as chunky:
        cut.codes = npy.store_array("codes", rng.integers(0, 999, (900, 4), np.int16), 1 / 75, temporal_dim=0)
        cut.voice = npy.store_array("voice", rng.normal(size=7).astype(np.float32))
        cut.mel = chunky.store_array("mel", rng.normal(size=(1200, 5)).astype(np.float32), 0.01, temporal_dim=0)
    cut.phones = [3, 1, 4]
    return CutSet([cut.truncate(offset=offset, duration=1.5).with_id(f"c{offset:g}") for offset in (0, 4.41, 10.5)])


@pytest.mark.parametrize("shar", [False, True])
def test_lhotse_s_custom_recordings_and_arrays(cuts, tmp_path, shar):
    cuts.to_file(source := tmp_path / "cuts.jsonl.gz")
    if shar:
        (source := tmp_path / "shar").mkdir()
        kinds = dict.fromkeys(("recording", "target", "context"), "flac") | {"phones": "jsonl", "mel": "lilcom"}
        cuts.to_shar(source, kinds | {"codes": "numpy", "voice": "numpy"}, shard_size=2)
        cuts = type(cuts).from_shar(in_dir=source)
    wanted = {
        cut.id: {"audio": cut.load_audio()[0], "clean": cut.load_target()[0], "context": noise(2, 0.3)[:, 0]}
        | {name: cut.load_custom(name) for name in ("codes", "voice", "mel")}
        | {"phones": np.array(cut.phones)}
        for cut in cuts
    }
    assert_same(
        converted(source, tmp_path / "out", "clean=target", "context", "codes", "voice", "mel", "phones"), wanted
    )
    fields = json.loads(cli("inspect", tmp_path / "out", "--json").stdout)["fields"]
    assert [fields[name].get("rate") for name in ("codes", "mel", "voice")] == [75, 100, None]
    assert fields["clean"]["aligned"] and not fields["context"]["aligned"]
    with pytest.warns(UserWarning, match="under codes, context, mel, target, voice are not stored"):
        streamload.convert(source, tmp_path / "plain")


def test_a_lhotse_array_with_time_on_its_last_axis(tmp_path):
    from lhotse import CutSet, Recording
    from lhotse.features.io import NumpyFilesWriter

    cut, codes = Recording.from_file(put(tmp_path / "a.wav", noise(0, 2))).to_cut(), np.arange(800).reshape(8, 100)
    cut.codes = NumpyFilesWriter(tmp_path / "arrays").store_array("codes", codes, 0.02, temporal_dim=-1)
    CutSet([cut.truncate(offset=1).with_id("a")]).to_file(tmp_path / "cuts.jsonl")
    found = converted(tmp_path / "cuts.jsonl", tmp_path / "out", "codes")["a"]
    assert np.array_equal(found["codes"], codes.T[50:]) and len(found["audio"]) == RATE


def test_a_dotted_audio_suffix_leaves_dots_in_keys(tmp_path):
    members = {f"a_sp{speed}.{name}.wav": encoded(noise(0)) for speed in (0.9, 1.1) for name in ("noisy", "clean")}
    made = converted(pack(tmp_path / "a.tar", members), tmp_path / "out", "clean", audio_column="noisy.wav")
    assert {id: set(fields) for id, fields in made.items()} == {f"a_sp{s}": {"audio", "clean"} for s in (0.9, 1.1)}


def test_numbered_sources_of_a_mixture_draw_a_warning(tmp_path):
    tar = pack(tmp_path / "a.tar", {f"mix.s{n}.wav": encoded(noise(n)) for n in (1, 2)})
    with pytest.warns(UserWarning, match="taken as separate samples"):
        streamload.convert(tar, tmp_path / "out")


@pytest.mark.filterwarnings("ignore:the audio or arrays under")
@pytest.mark.parametrize("command", [streamload.convert, streamload.index])
def test_a_wrong_audio_column_is_no_way_to_lose_the_audio(tmp_path, command):
    tar = pack(tmp_path / "a.tar", {f"a.{name}.wav": encoded(noise(0)) for name in ("noisy", "clean")})
    with pytest.raises(DataError, match=r"--audio-column: no sample.* has 'nosy\.wav'"):
        command(tar, tmp_path / "out", audio_column="nosy.wav", fields=["clean"])


def test_a_field_may_be_named_like_a_suffix(tmp_path):
    sample = {"id": "a", "audio": encoded(noise(0)), "wav": streamload.Audio(encoded(noise(1)))}
    streamload.convert([sample], tmp_path / "first")
    streamload.index(tmp_path / "first/shard-000000.tar", tmp_path / "again")
    got = streamload.ShardSet(tmp_path / "again")["a"]
    assert np.array_equal(got["audio"], noise(0)[:, 0]) and np.array_equal(got["wav"], noise(1)[:, 0])
