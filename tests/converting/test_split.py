import json
import resource
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from benchmarks.range_server import web_server
from support.processes import cli
from support.sets import RATE, ids, loader, make_corpus, signal

import streamload


def labelled(folder, values, shard_size=0.1):
    """A set of tars with a sample for each value of `lang`."""
    samples = [
        {"id": f"u{n}", "audio": streamload.Audio(signal(f"u{n}", 0.1), rate=RATE), "text": "word"}
        | ({} if value is None else {"lang": value})
        for n, value in enumerate(values)
    ]
    streamload.convert(samples, folder, shard_size=shard_size, jobs=1)
    return folder


def manifest_of(location):
    return json.loads(Path(location, "manifest.json").read_text())


def test_common_values_keep_their_tars_and_a_rare_one_is_pooled(tmp_path):
    values = ["br" if n % 20 == 0 else ("de", "en")[n % 2] for n in range(300)]
    labelled(tmp_path / "tars", values)
    streamload.add_fields(
        tmp_path / "tars", tmp_path / "all", lambda batch: {"n": [streamload.Array([int(i[1:])]) for i in batch["id"]]}
    )
    sets = streamload.split(tmp_path / "all", tmp_path / "by-lang", by="lang")
    assert sets == {lang: str(tmp_path / "by-lang" / lang) for lang in ("br", "de", "en")}
    shapes = {lang: (manifest_of(at)["version"], manifest_of(at)["count"]) for lang, at in sets.items()}
    old_shards = manifest_of(tmp_path / "all")["count"]
    assert old_shards > 8 and shapes == {"br": (3, 1), "de": (2, old_shards), "en": (2, old_shards)}
    for lang, location in sets.items():
        batches = list(loader(location))
        assert sorted(ids(batches)) == sorted(f"u{n}" for n, value in enumerate(values) if value == lang)
        for batch in batches:
            for name, audio, number in zip(batch["id"], batch["audio"], batch["n"]):
                assert np.array_equal(audio, signal(name, 0.1)) and number == int(name[1:])
        assert streamload.verify(location, jobs=1) == []
    with pytest.raises(streamload.DataError, match="both read and replaced"):
        streamload.add_fields(sets["br"], tmp_path / "all", dict, overwrite=True)

    mixed = loader(streamload.Mix(list(sets.values()), temperature=3))
    heard = Counter(meta["lang"] for batch in mixed for meta in batch["meta"])
    assert heard["br"] == pytest.approx(300 * 15 ** (1 / 3) / sum(n ** (1 / 3) for n in (15, 135, 150)), abs=2)


def test_any_value_gets_its_own_folder_inside(tmp_path):
    texts = ["de", "DE", "De", "..", ".", "../up", "/", "a/b", "a_b", "", " ", "x" * 999, "x" * 998, "日本", "中文"]
    values = [*texts, "a\0b", "unlabelled", "null", "1", "manifest.json", None, 1, 1.5, -2, True, ["de", "en"]]
    sets = streamload.split(labelled(tmp_path / "all", values), tmp_path / "out", by="lang")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all", "out"]
    assert {Path(location).resolve().parent for location in sets.values()} == {tmp_path / "out"}
    assert len({location.lower() for location in sets.values()}) == len(values)
    for number, key in enumerate([*values[:-2], "true", '["de","en"]']):
        assert [sample["id"] for sample in streamload.ShardSet(sets[key])] == [f"u{number}"]


def test_the_command_splits_by_more_values_than_it_may_open_files(tmp_path):
    shards, out = labelled(tmp_path / "all", [f"l{n % 100}" for n in range(200)]), tmp_path / "out"
    done = cli(
        "split", shards, out, "--by", "lang", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
    )
    assert len(done.stdout.splitlines()) == len(list(out.glob("*/*.idx"))) == 100, done.stderr
    with pytest.raises(streamload.DataError, match="overwrite"):
        streamload.split(shards, out, by="lang")
    with pytest.raises(streamload.DataError, match=r"no sample .* has a label 'language'; choose from .*lang"):
        streamload.split(shards, tmp_path / "none", by="language")
    assert not (tmp_path / "none").exists()


def test_a_shard_set_stands_for_its_location_with_its_storage_options(tmp_path):
    labelled(tmp_path / "all", ["de", "en"])
    with web_server(tmp_path) as server:
        shards = streamload.ShardSet(f"{server.url}/all", storage_options={"headers": {"X-Key": "k"}})
        for source in (shards, streamload.Mix([shards]), streamload.Mix({shards: 1})):
            assert sorted(ids(loader(source))) == ["u0", "u1"]
        assert all(headers["X-Key"] == "k" for headers in server.headers)


@pytest.mark.parametrize(
    "name",
    [
        "manifest.jsonl",
        "manifest.json",
        "a b.csv",
        "list.txt",
        "wav.scp",
        "a.parquet",
        "*.parquet",
        "{a,b}.parquet",
        "",
    ],
)
def test_a_dataset_over_a_corpus_says_how_to_index_it(tmp_path, name):
    make_corpus(tmp_path, [0.1])
    if name[:1].isalpha():
        (tmp_path / name).write_text("utt0000.wav|word\n")
    for source in (tmp_path / name, [tmp_path / name]) if not name.endswith((".txt", ".scp")) else [tmp_path / name]:
        with pytest.raises(streamload.DataError, match=f"`streamload index '?{tmp_path}.* OUT`"):
            loader(source)
