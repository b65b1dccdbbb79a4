"""A file on a web server that is replaced while it is read never comes back spliced."""

import itertools
import os

import pytest
from benchmarks.range_server import RangeHandler, web_server
from support.servers import Conditional

import streamload
from streamload.converting.samples.fetch import Fetcher
from streamload.corpora.record import Blob
from streamload.storage.location import Location
from streamload.storage.remote.client import Remote

SIZE = 17 << 20  # three requests of an open file
VALIDATORS = {
    "strong": lambda name: {"ETag": f'"{name}"'},
    "weak": lambda name: {"ETag": f'W/"{name}"'},
    "unquoted": lambda name: {"ETag": name},
    "date": lambda name: {"Last-Modified": f"Mon, 0{1 + (name != 'old')} Jan 2024 00:00:00 GMT"},
    "none": lambda name: {},
}
CHANGES = [*((kind, "new") for kind in VALIDATORS if kind != "none"), ("none", "longer"), ("none", "shorter")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    for name, size in [("old", SIZE), ("new", SIZE), ("longer", SIZE + 1), ("shorter", 1000)]:
        (folder / name).write_bytes(os.urandom(size))
    for copy in range(20):
        os.link(folder / "old", folder / f"copy{copy}")
    return folder


def serving(names, validators="strong"):
    """Answers each request from the next of these files."""
    names = iter(names)

    class Changing(Conditional):
        def serve(self, path, fault):
            self.send_file(self.server.folder / (name := next(names)), fault, VALIDATORS[validators](name))

    return Changing


def old_and_then(name):
    return itertools.chain(["old"], itertools.repeat(name))


def stream(url):
    with Location.of(url).open() as file:
        return b"".join(iter(lambda: file.read(1 << 20), b""))


def holds(file, data):
    """pytest would take minutes to show how two such files differ."""
    return file.read_bytes() == data


@pytest.mark.parametrize(("validators", "later"), CHANGES)
def test_a_resumed_read_starts_again_and_an_open_file_raises(folder, validators, later):
    handler = serving(old_and_then(later), validators)
    with web_server(folder, lambda path, number: None if number else "close", handler=handler) as server:
        assert holds(folder / later, Location.of(f"{server.url}/a.wav").read())
        assert server.headers[1]["If-Match"] == ('"old"' if validators == "strong" else None)
    with (
        web_server(folder, handler=serving(old_and_then(later), validators)) as server,
        pytest.raises(streamload.StorageError, match=r"a\.wav was replaced while it was read"),
    ):
        stream(f"{server.url}/a.wav?signature=1")


@pytest.mark.parametrize("validators", VALIDATORS)
def test_a_file_that_stays_costs_no_further_request(folder, validators):
    with web_server(folder, handler=serving(itertools.repeat("old"), validators)) as server:
        assert holds(folder / "old", stream(f"{server.url}/a.wav")) and len(server.requests) == 3


def test_the_same_bytes_under_another_etag_are_read_on(folder):
    uploaded_again, balanced = old_and_then("copy0"), itertools.cycle(["old", "copy0", "copy1"])
    for names in (uploaded_again, balanced):
        with web_server(folder, handler=serving(names)) as server:
            assert holds(folder / "old", stream(f"{server.url}/a.wav"))


def test_a_file_that_never_stops_changing_is_given_up(folder):
    handler = serving(itertools.cycle(f"copy{copy}" for copy in range(20)))
    with (
        web_server(folder, lambda path, number: "short", handler=handler) as server,
        pytest.raises(streamload.StorageError, match="was replaced"),
    ):
        Location.of(f"{server.url}/a.wav").read()


@pytest.mark.parametrize(("second", "outcome"), [("copy", "read on"), ("new", "raises")])
def test_a_read_stays_with_its_mirror_until_that_fails(folder, second, outcome):
    class Mirror(Conditional):
        def serve(self, path, fault):
            file = folder / ("new" if path.startswith("/new") else "old")
            self.send_file(file, fault, {"ETag": f'"{path}"'})

    class Redirector(RangeHandler):
        def serve(self, path, fault):
            self.reply(302, {"Location": f"{mirrors.url}/{next(paths)}"})

    with web_server(folder, handler=Mirror) as mirrors, web_server(folder, handler=Redirector) as home:
        paths = (f"copy{number}" for number in itertools.count())
        assert holds(folder / "old", stream(f"{home.url}/a.wav")) and len(home.requests) == 1

        paths = itertools.chain(["failing"], (f"{second}{number}" for number in itertools.count()))
        faults = iter([None])
        mirrors.fault = lambda path, number: next(faults, 500) if path == "/failing" else None
        if outcome == "raises":
            with pytest.raises(streamload.StorageError, match="was replaced"):
                stream(f"{home.url}/a.wav")
        else:
            assert holds(folder / "old", stream(f"{home.url}/a.wav"))


@pytest.mark.parametrize("validators", VALIDATORS)
def test_a_corpus_file_that_takes_two_requests_is_of_one_version(folder, validators):
    with web_server(folder, handler=serving(old_and_then("new"), validators)) as server:
        assert holds(folder / "new", Fetcher(Remote(), "").read(Blob(f"{server.url}/a.wav")))
