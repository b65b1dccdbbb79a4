"""The HTTP client: connections, redirects, proxies, certificates and odd servers."""

import base64
import json
import logging
import multiprocessing
import pickle
import shutil
import ssl
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
from benchmarks.range_server import SHORT, RangeHandler, certified, web_server
from support.servers import Proxy
from support.sets import ids, loader, make_corpus

import streamload
from streamload.storage.location import Location

DATA = bytes(range(251)) * 400
ONCE = {"retries": 0}
LOGIN = "Basic " + base64.b64encode(b"ann:p@ss").decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    for name in ("data", "100% é #1"):
        (folder / name).write_bytes(DATA)
    return folder


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose authority SSL_CERT_FILE names."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    return certified(tmp_path / "authority.pem")


def read(url, options=ONCE):
    return Location.of(url, options).read()


def read_in_parts(file):
    assert b"".join(file.read(at, 1000) for at in range(0, len(DATA), 1000)) == DATA


def test_each_process_keeps_its_own_connections(folder, tls):
    with web_server(folder, tls=tls) as server:
        file = Location.of(f"{server.url}/data", ONCE)
        read_in_parts(file)
        assert file.size() == len(DATA) and file.read(len(DATA), 1) == b"" and not (file.parent / "none").exists()
        read_in_parts(pickle.loads(pickle.dumps(file)))
        assert server.connections == 1

        child = multiprocessing.get_context("fork").Process(target=read_in_parts, args=[file], daemon=True)
        child.start()
        read_in_parts(file)
        child.join(60)
        read_in_parts(file)
        assert child.exitcode == 0 and server.connections == 2

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(read_in_parts, [file] * 4))
        assert server.connections <= 5


def test_a_kept_connection_that_the_server_closes_costs_no_try(folder):
    with web_server(folder, lambda path, number: None if number in (0, 2) else "hang up") as server:
        assert read(f"{server.url}/data") == read(f"{server.url}/data") == DATA
        with pytest.raises(streamload.StorageError, match="closed connection"):
            read(f"{server.url}/data")
        assert len(server.requests) == 5


def test_certificates_are_checked_unless_the_program_turns_that_off(folder, tls, monkeypatch, tmp_path):
    certified(tmp_path / "other.pem")
    with web_server(folder, tls=tls) as server:
        with pytest.raises(streamload.StorageError, match="mismatch"):
            read(server.url.replace("127.0.0.1", "localhost") + "/data")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
        with pytest.raises(streamload.StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            read(f"{server.url}/data")
        monkeypatch.setattr(ssl, "_create_default_https_context", ssl._create_unverified_context)
        with pytest.warns(match="Unverified HTTPS"):
            assert read(f"{server.url}/data") == DATA


def test_a_urllib3_that_takes_no_pools_of_ours_is_refused_with_a_remedy(folder, tls, monkeypatch):
    monkeypatch.setattr(urllib3, "PoolManager", lambda **options: types.SimpleNamespace())
    with web_server(folder, tls=tls) as server, pytest.raises(ImportError, match="install urllib3<3"):
        read(f"{server.url}/data")


@pytest.mark.parametrize("fault", ["short", "short, size unknown"])
def test_a_short_206_is_continued(folder, fault):
    with web_server(folder, lambda path, number: fault) as server:
        file = Location.of(f"{server.url}/data", ONCE)
        assert file.read() == DATA and server.sent == len(DATA)
        assert file.read(7, 2 * SHORT + 1) == DATA[7 : 2 * SHORT + 8] and file.read(7, 10**6) == DATA[7:]
        assert file.remote.read_many(file.url, [(5, 40_000), (50_000, 60_000)]) == [DATA[5:40_005], DATA[50_000:]]


@pytest.mark.parametrize("fault", ["drip", "drip headers"])
def test_a_dripping_server_times_out(folder, fault):
    with (
        web_server(folder, lambda path, number: fault) as server,
        pytest.raises(streamload.StorageError, match="timed out"),
    ):
        Location.of(f"{server.url}/data", ONCE | {"timeout": 0.2}).read(0, 500)


def test_redirects_keep_credentials_within_their_origin(folder, caplog):
    caplog.set_level(logging.DEBUG)
    moves = {}
    with web_server(folder, lambda path, _: moves.get(path)) as home, web_server(folder, home.fault) as other:
        for status in (301, 302, 303, 307, 308):
            moves[f"/{status}"] = status, {"Location": "data"}
            url = home.url.replace("://", "://ann:p%40ss@") + f"/{status}"
            assert Location.of(url, {"headers": {"x-token": "t"}}).read(5, 9) == DATA[5:14]
            assert (home.headers[-1]["Authorization"], home.headers[-1]["X-Token"]) == (LOGIN, "t")
        assert home.connections == 1

        moves["/away"] = 307, {"Location": f"{other.url}/back?signature=hunter2"}
        moves["/back"] = 307, {"Location": f"{home.url}/data"}
        assert read(url.replace("/308", "/away"), {"headers": {"x-token": "t"}}) == DATA
        for headers in (other.headers[-1], home.headers[-1]):
            assert (headers["Authorization"], headers["X-Token"]) == (None, None)
        assert other.requests[0][0] == "/back?signature=hunter2"
        assert "GET /back" in caplog.text and "hunter2" not in caplog.text

        for target, error in [("loop", "more than 10 times"), ((folder / "data").as_uri(), "no web address")]:
            moves["/loop"] = 302, {"Location": target}
            with pytest.raises(streamload.StorageError, match=error):
                read(f"{home.url}/loop", None)


def test_a_token_with_its_line_break_is_named_and_not_shown(folder):
    with web_server(folder) as server, pytest.raises(streamload.StorageError, match="X-Token holds a line") as caught:
        read(f"{server.url}/data", {"headers": {"X-Token": "hunter2\n"}})
    assert "hunter2" not in str(caught.value)


def test_names_are_quoted_once(folder):
    with web_server(folder) as server:
        for name in ("100% é %231", "100%25%20%C3%A9%20%231", "100% é #1", "data#t=10", "data?key=1#part"):
            assert read(f"{server.url}/{name}") == DATA
        assert server.requests[-1][0] == "/data?key=1"


NAMES = ["a#1", "a%41", "what?", "100%", "a b+(1);é"]


@pytest.mark.parametrize("query", ["", "?signature=a%2Fb%3D"])
def test_names_in_a_manifest_mean_what_they_do_on_disk(tmp_path, query):
    make_corpus(tmp_path, [0.1 * (1 + n) for n in range(len(NAMES))])
    for number, name in enumerate(NAMES):
        (tmp_path / f"utt{number:04d}.wav").rename(tmp_path / f"{name}.wav")
    (tmp_path / "n.jsonl").write_text("\n".join(json.dumps({"audio": f"{name}.wav", "text": name}) for name in NAMES))
    streamload.convert(tmp_path / "n.jsonl", tmp_path / "local", jobs=1)
    with web_server(tmp_path) as server:
        streamload.convert(f"{server.url}/n.jsonl{query}", tmp_path / "remote", jobs=1)
        assert {path.partition("?")[2] for path, *_ in server.requests} == {query[1:]}
        assert [(Location(server.url + query) / name).name for name in NAMES] == NAMES
    local, remote = (
        sorted((s["id"], s["text"], s["duration"]) for s in streamload.ShardSet(tmp_path / out))
        for out in ("local", "remote")
    )
    assert remote == local and len(local) == len(NAMES)


def test_an_index_of_oddly_named_tars_is_served(shards, tmp_path):
    shutil.copy(shards / "shard-000000.tar", tmp_path / "part #1%41.tar")
    streamload.index(tmp_path / "part #1%41.tar", tmp_path / "index")
    with web_server(tmp_path) as server:
        assert ids(loader(f"{server.url}/index")) == ids(loader(tmp_path / "index"))
        assert "/part%20%231%2541.tar" in [path for path, *_ in server.requests]


def test_a_signed_url_is_sent_as_it_is_spelt(folder):
    signed = "a(1)%28,'.wav?Policy=a~b_&Signature=c%2F%3D"
    with web_server(folder) as server:
        folder_url = Location.of(f"{server.url}/?other=1")
        assert not Location.of(f"{server.url}/{signed}").exists() and not (folder_url / signed).exists()
        assert [path for path, *_ in server.requests] == [f"/{signed}"] * 2


def test_a_server_that_ignores_ranges_without_an_end(folder):
    class OldAzure(RangeHandler):
        def serve(self, path, fault):
            super().serve(path, "ignore range" if self.headers["Range"].endswith("-") else fault)

    with web_server(folder, handler=OldAzure) as server:
        assert Location.of(f"{server.url}/data", ONCE).read(7) == DATA[7:]


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_proxy_of_another_kind_is_refused_with_a_remedy(folder, monkeypatch, variable):
    with web_server(folder, handler=Proxy) as proxy, web_server(folder) as server:
        monkeypatch.setenv(variable, proxy.url.replace("http://", "socks5://ann:hunter2@"))
        with pytest.raises(streamload.StorageError, match=f"{variable.lower()} names a socks5 .* no_proxy") as caught:
            read(f"{server.url}/data", None)
        assert "hunter2" not in str(caught.value) and proxy.connections == server.connections == 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert read(f"{server.url}/data") == DATA


@pytest.mark.parametrize(
    ("scheme", "variables"),
    [("http://", ["all_proxy"]), ("https://", ["http_proxy", "https_proxy"]), ("", ["http_proxy", "https_proxy"])],
)
def test_proxies_come_from_the_environment(folder, tls, monkeypatch, scheme, variables):
    with (
        web_server(folder, handler=Proxy, tls=tls if scheme == "https://" else None) as proxy,
        web_server(folder) as plain,
        web_server(folder, tls=tls) as safe,
    ):
        for variable in variables:
            monkeypatch.setenv(variable, f"{scheme}ann:p%40ss@127.0.0.1:{proxy.server_port}")
        for server in (plain, safe, safe):
            assert read(f"{server.url}/data") == DATA
        assert [path for path, *_ in proxy.requests] == [f"{plain.url}/data", safe.url.removeprefix("https://")]
        assert [headers["Proxy-Authorization"] for headers in proxy.headers + safe.headers] == [
            LOGIN,
            LOGIN,
            None,
            None,
        ]

        monkeypatch.setenv("no_proxy", "example.org,127.0.0.1")
        assert read(f"{plain.url}/data") == DATA and len(plain.requests) == 1


def test_a_server_that_answers_403_for_missing_files(shards, tmp_path, caplog):
    shutil.copy(shards / "shard-000000.tar", tmp_path / "audio_0.tar")  # as NeMo names them, so manifests are sought
    with web_server(tmp_path, lambda path, number: None if path.endswith(".tar") else 403) as server:
        assert streamload.convert(f"{server.url}/audio_0.tar", tmp_path / "out", jobs=1).samples
        assert "tarred_audio_manifest.json is taken to be missing" in caplog.text
        for name in ("wav.scp", "train.jsonl"):
            with pytest.raises(streamload.StorageError, match=rf"{name}.*403"):
                streamload.convert(f"{server.url}/{name}", tmp_path / "none", jobs=1)
