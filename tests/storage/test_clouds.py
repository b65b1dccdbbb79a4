"""The real clients of s3://, gs://, az:// and hf://, against imitations of their servers.

The clients run in one process of their own, which has none of the user's credentials and can reach only loopback.
"""

import contextlib
import logging.handlers
import multiprocessing
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
from benchmarks.range_server import web_server
from support import servers
from support.processes import free_port
from support.sets import ids, imprint, loader, make_corpus

import streamload
from streamload.storage.location import Location
from streamload.storage.remote import retry

ROOTS = {"s3": "s3://bucket", "gs": "gs://bucket", "az": "az://bucket", "hf": "hf://datasets/org/bucket"}
HANDLERS = {"s3": servers.S3, "gs": servers.GCS, "az": servers.Azure, "hf": servers.Hub}
FORK = {"multiprocessing_context": "fork"}


def login(scheme, endpoint, secret="right"):
    assert endpoint.startswith("http://127.0.0.1:")
    key = "lister" if secret == "right" else secret
    return {
        "s3": {"endpoint_url": endpoint, "key": key, "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}},
        "gs": {"endpoint_url": endpoint, "token": secret, "project": "dummy"},
        "az": {"connection_string": f"BlobEndpoint={endpoint}/account;SharedAccessSignature=sv=1&sig={secret}"},
        "hf": {"endpoint": endpoint, "token": secret},
    }[scheme]


def confine(home, hub):
    """Runs before any client is imported."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "TMPDIR") if name in os.environ}
    os.environ.clear()
    os.environ.update(kept, HOME=home, HF_ENDPOINT=hub, HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", FETCH_RAW_TOKEN_EXPIRY="false")
    os.environ.update(GCSFS_NO_TELEMETRY="1", DO_NOT_TRACK="1")  # gcsfs would probe the metadata server

    def only_loopback(event, arguments):
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if host not in ("127.0.0.1", b"127.0.0.1"):
            pathlib.Path(home, "stopped").write_text(repr(host))  # since a client may swallow the error
            raise AssertionError(host)

    def no_channel(*_, **__):
        raise SystemExit("a gRPC channel would crash forked workers")

    sys.addaudithook(only_loopback)
    import grpc

    grpc.secure_channel = grpc.insecure_channel = grpc.aio.secure_channel = grpc.aio.insecure_channel = no_channel
    retry.FIRST_PAUSE, retry.LONGEST_PAUSE, retry.START_SECONDS = 0.01, 0.05, 0.1


@pytest.fixture(scope="module")
def bucket(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    shutil.copytree(shards, folder / "set")
    make_corpus(folder / "corpus", [0.2, 0.3])
    (folder / "corpus/wav.scp").write_text("a utt0000.wav\nb utt0001.wav\n")
    (folder / "corpus/text").write_text("a one\nb two\n")
    (folder / "corpus/notes.secret").write_text("unreadable")
    (folder / "empty").touch()
    (folder / "bare").mkdir()
    shutil.copy(shards / "shard-000000.tar", folder / "bare")
    return folder


@pytest.fixture(scope="module")
def clouds(bucket):
    with contextlib.ExitStack() as stack:
        found = {name: stack.enter_context(web_server(bucket, handler=kind)) for name, kind in HANDLERS.items()}
        found["cdn"] = stack.enter_context(web_server(bucket, handler=servers.HubFiles))
        found["hf"].cdn = found["cdn"].url
        yield found


@pytest.fixture(scope="module")
def confined(clouds, tmp_path_factory):
    """Calls a function in the clients' process."""
    settings = str(home := tmp_path_factory.mktemp("home")), clouds["hf"].url
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), confine, settings)
    process = pool.submit(os.getpid).result(120)
    yield lambda function, *arguments: pool.submit(function, *arguments).result(120)
    os.kill(process, 9)  # it may hang, if a test has failed
    pool.shutdown()
    assert not (home / "stopped").exists(), f"a client looked for {(home / 'stopped').read_text()}"


def batches(source, options=None):
    return list(map(imprint, loader(source, 2, FORK, buffer_mb=1, storage_options=options)))


@pytest.mark.parametrize("scheme", ROOTS)
def test_forked_workers_get_the_same_batches_with_each_byte_read_about_once(scheme, clouds, confined, shards):
    before = clouds[scheme].sent + clouds["cdn"].sent
    assert confined(batches, f"{ROOTS[scheme]}/set", login(scheme, clouds[scheme].url)) == batches(shards)
    assert clouds[scheme].sent + clouds["cdn"].sent - before < 1.1 * sum(f.stat().st_size for f in shards.iterdir())
    if scheme == "hf":
        assert {headers["Authorization"] for headers in clouds["cdn"].headers} == {None}


def read_to_the_end(root, options, out):
    tar, empty, missing = (Location.of(root, options) / name for name in ("bare/shard-000000.tar", "empty", "missing"))
    size = tar.size()
    assert len(tar.read()) == size and len(tar.read(size - 5, 100)) == 5 and tar.read(size, 100) == b""
    assert empty.read() == b"" and empty.exists() and empty.size() == 0
    assert not missing.exists() and missing.size() is None
    assert streamload.convert(f"{root}/corpus/manifest.jsonl", out, jobs=1, storage_options=options).samples == 2
    return ids(loader(f"{root}/bare/*.tar", 1, FORK, storage_options=options))


@pytest.mark.parametrize("scheme", ROOTS)
def test_files_are_read_to_their_end(scheme, clouds, confined, bucket, tmp_path):
    found = confined(read_to_the_end, ROOTS[scheme], login(scheme, clouds[scheme].url), tmp_path / "out")
    assert found == ids(loader(bucket / "bare/shard-000000.tar", 1))


def first_error(source, options):
    with pytest.raises(streamload.StorageError) as caught:
        loader(source, storage_options=options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [("s3", "InvalidAccessKeyId"), ("gs", "Invalid Credentials"), ("az", "AuthenticationFailed"), ("hf", "not found")],
)
def test_a_wrong_credential_or_address_fails_with_its_cause(scheme, cause, clouds, confined):
    source = f"{ROOTS[scheme]}/set"
    error = confined(first_error, source, login(scheme, clouds[scheme].url, "hunter2"))
    assert cause in error and "hunter2" not in error
    error = confined(first_error, source, login(scheme, f"http://127.0.0.1:{free_port()}"))
    assert "connect" in error.lower() and "Timeout" not in error


def test_a_wrong_bucket_is_not_taken_for_an_unfinished_set(clouds, confined):
    assert "NoSuchBucket" in confined(first_error, "s3://other/set", login("s3", clouds["s3"].url))


def with_warnings(function, *arguments):
    kept = logging.handlers.BufferingHandler(1000)
    logging.getLogger("streamload").addHandler(kept)
    try:
        return function(*arguments), [record.getMessage() for record in kept.buffer]
    finally:
        logging.getLogger("streamload").removeHandler(kept)


def read_twice(url, options):
    file = Location.of(url, options)
    return file.read(), file.read()


@pytest.mark.parametrize("scheme", ROOTS)
def test_outages_and_retry_after(scheme, clouds, confined, monkeypatch):
    outage = [500, 503, "hang up", "close", "garble", "reset", *[500, 503] * 3]
    faults, times = [None, (429, {"Retry-After": "1"}), *outage, None], []

    def fault(path, number):
        if path.endswith("/text"):
            times.append(time.monotonic())
            return faults.pop(0)

    monkeypatch.setattr(clouds[scheme], "fault", fault)
    url, options = f"{ROOTS[scheme]}/corpus/text", login(scheme, clouds[scheme].url)
    texts, warnings = confined(with_warnings, read_twice, url, options)
    assert texts == (b"a one\nb two\n",) * 2 and not faults and times[2] - times[1] >= 1
    assert len(warnings) == 2 and "429" in warnings[0] and "answers again" in warnings[1]


def read_while_credentials_come_and_go(options):
    keys = {"AWS_ACCESS_KEY_ID": options.pop("key"), "AWS_SECRET_ACCESS_KEY": options.pop("secret")}
    file, logger = Location.of("s3://bucket/corpus/text", options), logging.getLogger("streamload")
    with mock.patch.dict(os.environ, keys):
        file.read()
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(retry, "OUTAGE_SECONDS", 10),
        mock.patch.object(logger, "warning", lambda *_: os.environ.update(keys)),
    ):
        return pickle.loads(pickle.dumps(file)).read()  # with a new client, as in the next epoch's worker


def test_a_client_that_found_no_credentials_looks_again(clouds, confined):
    assert confined(read_while_credentials_come_and_go, login("s3", clouds["s3"].url)) == b"a one\nb two\n"


def use_a_token_that_is_renewed_on_disk(options, method):
    def log_in(token):
        keys = f"aws_access_key_id=lister\naws_secret_access_key=dummy\naws_session_token={token}"
        credentials.write_text(f"[default]\n{keys}\n")

    credentials = pathlib.Path.home() / "credentials"
    file = Location.of("s3://bucket/corpus/text", {name: options[name] for name in ("endpoint_url", "client_kwargs")})
    with mock.patch.dict(os.environ, AWS_SHARED_CREDENTIALS_FILE=str(credentials)):
        log_in("expired")
        with pytest.raises(streamload.StorageError, match="400"):
            getattr(file, method)()
        with (
            mock.patch.object(retry, "START_SECONDS", 30),
            mock.patch.object(logging.getLogger("streamload"), "warning", lambda *_: log_in("renewed")),
            mock.patch.object(retry, "_WARNING_SECONDS", 0),
        ):
            return getattr(file, method)()


@pytest.mark.parametrize(("method", "expected"), [("read", b"a one\nb two\n"), ("size", 12)])
def test_an_expired_token_is_waited_out_until_it_is_renewed_on_disk(clouds, confined, method, expected):
    assert confined(use_a_token_that_is_renewed_on_disk, login("s3", clouds["s3"].url), method) == expected


def read_while_replaced(url, options, path):
    """The same bytes may be uploaded again, but no others."""

    def upload(byte):
        path.write_bytes(byte * (17 << 20))

    upload(b"a")
    with Location.of(url, options).open() as file:
        upload(b"a")
        assert set(file.read(9 << 20)) == set(b"a")
        upload(b"b")
        with pytest.raises(streamload.StorageError, match=r"changing\.tar was replaced"):
            file.read(8 << 20)


def distinct_bytes(url, options):
    data = Location.of(url, options).read()
    return len(data), data.count(b"a"), data.count(b"b")


@pytest.mark.parametrize("scheme", ROOTS)
def test_a_file_that_is_replaced_is_not_spliced(scheme, clouds, confined, bucket, monkeypatch):
    url, options, path = f"{ROOTS[scheme]}/changing.tar", login(scheme, clouds[scheme].url), bucket / "changing.tar"
    confined(read_while_replaced, url, options, path)

    def replace_after_the_first_request(_, number):
        if number == first:
            return "close" if scheme == "hf" else None
        if number == first + 1:
            path.write_bytes(b"a" * (17 << 20))

    server = clouds["cdn" if scheme == "hf" else scheme]
    first = len(server.requests)
    monkeypatch.setattr(server, "fault", replace_after_the_first_request)
    assert confined(distinct_bytes, url, options) == (17 << 20, 17 << 20, 0)
    assert server.headers[first + 1]["If-Match"] or "ifGenerationMatch" in server.requests[first + 1][0]


def read_ranges(url, options, rounds):
    file = Location.of(url, options)
    with ThreadPoolExecutor(16) as threads:
        return b"".join(threads.map(lambda number: file.read(1 + number * 100, 100), range(rounds)))


def test_the_hub_is_asked_for_an_address_once_until_it_expires(clouds, confined, bucket, monkeypatch):
    hub, cdn = clouds["hf"], clouds["cdn"]
    before, halfway = len(hub.requests), len(cdn.requests) + 100

    def expire_halfway(path, number):
        if number == halfway:
            cdn.oldest_serial = len(hub.requests) + 1

    monkeypatch.setattr(cdn, "fault", expire_halfway)
    options = login("hf", hub.url) | {"retries": 0}
    data = confined(read_ranges, f"{ROOTS['hf']}/bare/shard-000000.tar", options, 200)
    assert data == (bucket / "bare/shard-000000.tar").read_bytes()[1:20_001]
    assert sum("/resolve/" in path for path, *_ in hub.requests[before:]) == 2


def test_the_hubs_reason_for_a_refusal_is_shown(clouds, confined):
    error = confined(first_error, f"{ROOTS['hf']}/gated", login("hf", clouds["hf"].url))
    assert "You are not in the list" in error and "missing file" not in error


def read_with_a_changed_gcsfs(options):
    from gcsfs.core import GCSFileSystem

    with mock.patch.object(GCSFileSystem, "_request", GCSFileSystem._request.__wrapped__):
        error = first_error("gs://bucket/set", options)
        return error, Location.of("gs://bucket/corpus/text", options | {"retries": 0}).read()


def test_a_gcsfs_whose_retries_cannot_be_turned_off_is_named_with_a_remedy_that_works(clouds, confined):
    error, text = confined(read_with_a_changed_gcsfs, login("gs", clouds["gs"].url))
    assert "install gcsfs<" in error and "setting 'retries'" in error and text == b"a one\nb two\n"


def convert(source, out, options, format=None):
    return streamload.convert(source, out, format=format, jobs=1, storage_options=options).samples


@pytest.mark.parametrize(
    ("source", "samples"), [("corpus/wav.scp", 2), ("corpus/manifest.jsonl", 2), ("bare/shard-000000.tar", None)]
)
def test_optional_files_on_s3_that_may_not_be_listed(source, samples, clouds, confined, bucket, tmp_path):
    options = login("s3", clouds["s3"].url, "reader")
    count, warnings = confined(with_warnings, convert, f"s3://bucket/{source}", tmp_path / "out", options)
    assert count == (samples or len(ids(loader(bucket / source))))
    assert any("corpus/segments is taken to be missing" in line for line in warnings) == source.endswith(".scp")


def convert_and_add_a_field(options):
    made = convert("s3://bucket/corpus/manifest.jsonl", "s3://bucket/made", options)
    sevens = {"n": [streamload.Array([7])] * made}
    streamload.add_fields("s3://bucket/made", "s3://bucket/more", lambda batch: sevens, storage_options=options)


def test_writing_to_s3_that_answers_403_for_missing_files(clouds, confined, bucket):
    confined(convert_and_add_a_field, login("s3", clouds["s3"].url, "tenant"))
    assert [batch["n"].tolist() for batch in loader(bucket / "more")] == [[[7], [7]]]


def exists(url, options):
    return Location.of(url, options).exists()


def test_a_403_is_an_error_where_it_cannot_mean_a_missing_optional_file(clouds, confined):
    reader, lister, stranger = (login("s3", clouds["s3"].url, key) for key in ("reader", "lister", "stranger"))
    assert "also answers so for a missing file" in confined(first_error, "s3://bucket/bare", reader)
    for options, cause in [(lister, "AccessDenied"), (stranger, "InvalidAccessKeyId")]:
        with pytest.raises(streamload.StorageError, match=cause):
            confined(exists, "s3://bucket/corpus/notes.secret", options)


def test_a_fork_gets_an_event_loop_though_an_old_fsspec_gives_it_none():
    code = """if True:
        import asyncio, os, unittest.mock
        with unittest.mock.patch("os.register_at_fork"):  # as up to fsspec 2025.3.0
            from fsspec import asyn
        import streamload.storage.remote.client
        asyn.get_loop()
        if not os.fork():
            print(asyn.sync(asyn.get_loop(), asyncio.sleep, 0, "ran", timeout=5), flush=True)
            os._exit(0)
        os.wait()
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "ran\n"
