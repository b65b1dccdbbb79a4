"""What the client of each cloud needs to behave, and how it gets a range with its validator.

fsspec's `cat_file` cannot serve for that: it takes no condition, and does not tell the version.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from streamload.errors import missing_extra
from streamload.storage.forks import no_fork
from streamload.storage.remote.failures import Failure
from streamload.storage.remote.pin import Pin
from streamload.storage.remote.retry import CONNECT_SECONDS

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "hf": "hf"}

_Response = tuple[bytes, Mapping[str, str]]  # the body and the headers


def make_client(protocol: str, options: dict[str, Any], keeps_retries: bool) -> Any:
    extra = _EXTRAS.get(protocol, "")
    options = {"skip_instance_cache": True, "use_listings_cache": False} | options
    try:
        with no_fork:  # an import holds its module's lock, and the Hub's session is made under one
            kind = importlib.import_module("fsspec").get_filesystem_class(protocol)
            if extra == "hf":
                importlib.import_module("huggingface_hub").get_session()
        make = {"s3": _s3, "gs": _gcs, "az": _azure}.get(extra)
        return make(kind, options, keeps_retries) if make else kind(**options)
    except ImportError as error:
        if not extra:
            raise
        raise ImportError(missing_extra(f"{protocol}://", extra)) from error
    except ValueError as error:  # a wrong option, unless it wraps a failed request for a token
        raise Failure(str(error), is_final=not error.__cause__) from None


def range_getter(protocol: str) -> Callable[[Any, str, int, int, Pin, float], _Response] | None:
    return {"s3": _s3_range, "gs": _gcs_range, "az": _azure_range}.get(_EXTRAS.get(protocol, ""))


def _s3(kind: type, options: dict[str, Any], keeps_retries: bool) -> Any:
    from botocore.config import Config

    # Some S3-compatible servers send the whole object's checksum with a range. Each sample has its
    # own CRC anyway.
    wanted = {"response_checksum_validation": "when_required", "max_pool_connections": 32}
    config = {name: value for name, value in wanted.items() if name in Config.OPTION_DEFAULTS}
    if not keeps_retries:
        config["retries"] = {"total_max_attempts": 1}
    config |= options.get("config_kwargs") or {}
    client = kind(**options | {"config_kwargs": config})
    if not keeps_retries:
        client.retries = 1  # s3fs's own count, of all tries
    return client


def _s3_range(client: Any, url: str, start: int, stop: int, pin: Pin, timeout: float) -> _Response:
    from fsspec.asyn import sync

    async def read(body: Any) -> bytes:
        with contextlib.closing(body):
            return await body.read()

    bucket, key, version = client.split_path(url)
    request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"} | client.req_kw
    if version:
        request["VersionId"] = version
    if pin.if_match:
        request["IfMatch"] = pin.if_match
    response = client.call_s3("get_object", **request, timeout=timeout)
    data = sync(client.loop, read, response["Body"], timeout=timeout)
    return data, response["ResponseMetadata"]["HTTPHeaders"]


def _gcs(kind: type, options: dict[str, Any], keeps_retries: bool) -> Any:
    # gcsfs's default class opens a gRPC channel, which crashes processes that are forked later.
    plain = importlib.import_module("gcsfs.core").GCSFileSystem
    if keeps_retries:
        return plain(**options)
    from aiohttp import ClientTimeout

    limits = ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=60)
    session = {"raise_for_status": _raise_with_headers, "timeout": limits}
    session |= options.get("session_kwargs") or {}
    client = plain(**options | {"session_kwargs": session})
    try:  # gcsfs has no setting for its retries
        client._request = functools.partial(plain._request.__wrapped__, client)  # noqa: SLF001
    except AttributeError:
        remedy = "install gcsfs<2027, or keep them by setting 'retries' in storage_options"
        raise Failure(f"gcsfs's retries cannot be turned off; {remedy}", is_final=True) from None
    return client


def _gcs_range(client: Any, url: str, start: int, stop: int, pin: Pin, timeout: float) -> _Response:
    """The generation serves as the ETag, since the real one also changes with the metadata."""
    request = {
        "headers": {"Range": f"bytes={start}-{stop - 1}"},
        "ifGenerationMatch": pin.etag if (pin.etag or "").isdecimal() else None,
    }
    headers, data = client.call("GET", client.url(url), **request, timeout=timeout)
    etag = headers.get("x-goog-generation") or headers.get("etag")
    return data, {"etag": etag, "content-range": headers.get("content-range", "")}


async def _raise_with_headers(response: Any) -> None:
    """gcsfs's own errors have no Retry-After."""
    if response.status == 429 or response.status >= 500:
        response.raise_for_status()


def _azure(kind: type, options: dict[str, Any], keeps_retries: bool) -> Any:
    if keeps_retries:
        return kind(**options)
    client = kind(**{"connection_timeout": CONNECT_SECONDS} | options)
    service = client.service_client  # adlfs passes on no setting for the retries
    client.service_client = type(service)(service.url, service.credential, retry_total=0)
    return client


def _azure_range(
    client: Any, url: str, start: int, stop: int, pin: Pin, timeout: float
) -> _Response:
    from azure.core import MatchConditions
    from fsspec.asyn import sync

    container, name, version = client.split_path(url)
    request = {"offset": start, "length": stop - start, "version_id": version}
    for limit in client.storage_options.keys() & {"connection_timeout", "read_timeout"}:
        request[limit] = client.storage_options[limit]
    if pin.if_match:
        request |= {"etag": pin.if_match, "match_condition": MatchConditions.IfNotModified}

    async def read() -> _Response:
        blob = await client.service_client.get_blob_client(container, name).download_blob(**request)
        headers = {"etag": blob.properties.etag, "content-range": blob.properties.content_range}
        return await blob.readall(), headers

    return sync(client.loop, read, timeout=timeout)
