"""Servers on loopback for the remote tests: a real S3 server, a proxy, and imitations of the clouds."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import urllib.parse

from benchmarks.range_server import RangeHandler

from support.processes import free_port, wait_until


@contextlib.contextmanager
def s3_server(rclone, folder):
    """Serves the folders in `folder` as buckets, and yields the storage options for them."""
    port, key, secret = free_port(), "test-key", "test-secret-value"
    command = [rclone, "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--auth-key", f"{key},{secret}"]
    process = subprocess.Popen([*command, "--config", os.devnull, "--quiet"], stderr=subprocess.DEVNULL)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        assert wait_until(listening)
        yield {
            "key": key,
            "secret": secret,
            "endpoint_url": f"http://127.0.0.1:{port}",
            "client_kwargs": {"region_name": "us-east-1"},
        }
    finally:
        process.kill()
        process.wait()


class Proxy(RangeHandler):
    """Serves plain requests from its own folder, and tunnels others to a port on loopback."""

    def do_CONNECT(self):
        self.server.requests.append((self.path, None, None))
        self.server.headers.append(self.headers)
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.reply(200)
            while True:
                for side in select.select([self.connection, far], [], [])[0]:
                    if not (data := side.recv(1 << 16)):
                        return
                    (self.connection if side is far else far).sendall(data)


class Conditional(RangeHandler):
    """Heeds If-Match, which only a strong ETag can meet."""

    def send_file(self, file, fault=None, headers=None):
        etag, wanted = (headers or {}).get("ETag", ""), self.headers["If-Match"]
        if wanted and (wanted != etag or not etag.startswith('"')):
            return self.reply(412)
        return super().send_file(file, fault, headers)


class _Cloud(Conditional):
    """The reading half of a store's API. The server's folder is the bucket named `bucket`."""

    def send_file(self, file, fault=None, headers=None):
        super().send_file(file, fault, {"ETag": f'"{file.stat().st_mtime_ns}"'} | (headers or {}))

    def entries(self, prefix):
        """(key, size) for what starts with `prefix`, down to the next slash. Folders end in one, and have no size."""
        folder, _, start = prefix.rpartition("/")
        for path in sorted((self.server.folder / folder).glob(start + "*")):
            key = str(path.relative_to(self.server.folder))
            yield (key, path.stat().st_size) if path.is_file() else (key + "/", None)

    def query(self, name):
        return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query)).get(name, "")

    def reply_json(self, status, value, headers=None):
        self.reply(status, {"Content-Type": "application/json"} | (headers or {}), json.dumps(value).encode())

    def reply_xml(self, status, text, headers=None):
        self.reply(status, {"Content-Type": "application/xml"} | (headers or {}), text.encode())


class S3(_Cloud):
    """The key `reader` may not list, so it gets 403 for a missing file. `lister` may. Neither may read *.secret.

    `tenant` may list but gets that 403 too, as a key does whose right to list is tied to a prefix.
    The session token `expired` is refused.
    """

    def do_PUT(self):
        data, file = self.rfile.read(int(self.headers["Content-Length"])), self.written_file()
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(data)
        self.reply(200, {"ETag": '"1"'})

    def do_DELETE(self):
        self.written_file().unlink(missing_ok=True)
        self.reply(204)

    def written_file(self):
        return self.server.folder / self.path.removeprefix("/bucket/")

    def serve(self, path, fault):
        user = re.search(r"Credential=(\w+)", self.headers["Authorization"])[1]
        bucket, _, key = path[1:].partition("/")
        if user not in ("reader", "lister", "tenant"):
            return self.refuse(403, "InvalidAccessKeyId")
        if self.headers["X-Amz-Security-Token"] == "expired":
            return self.refuse(400, "ExpiredToken")
        if bucket != "bucket":
            return self.refuse(404, "NoSuchBucket")
        if (self.server.folder / key).is_file() and not key.endswith(".secret"):
            return self.send_file(self.server.folder / key, fault)
        if user == "reader" or (user == "tenant" and key) or (self.server.folder / key).is_file():
            return self.refuse(403, "AccessDenied")
        if key:
            return self.refuse(404, "NoSuchKey")
        listed = "".join(
            f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
            if size is None
            else f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>"
            for key, size in self.entries(self.query("prefix"))
        )
        return self.reply_xml(200, f"<ListBucketResult>{listed}</ListBucketResult>")

    def refuse(self, status, code):
        self.reply_xml(status, f"<Error><Code>{code}</Code><Message>Refused</Message></Error>")


class GCS(_Cloud):
    def serve(self, path, fault):
        if self.headers["Authorization"] != "Bearer right":
            return self.reply_json(401, {"error": {"code": 401, "message": "Invalid Credentials"}})
        key = path.partition("/b/bucket/o")[2].lstrip("/")
        if not key:
            entries = list(self.entries(self.query("prefix")))
            items = [{"name": key, "size": str(size)} for key, size in entries if size is not None]
            return self.reply_json(200, {"items": items, "prefixes": [key for key, size in entries if size is None]})
        if not (file := self.server.folder / key).is_file():
            return self.reply_json(404, {"error": {"code": 404, "message": "No such object"}})
        if self.query("ifGenerationMatch") not in ("", generation := str(file.stat().st_mtime_ns)):
            return self.reply_json(412, {"error": {"code": 412, "message": "Precondition Failed"}})
        if self.query("alt") == "media":
            return self.send_file(file, fault, {"x-goog-generation": generation})
        return self.reply_json(200, {"kind": "storage#object", "name": key, "size": str(file.stat().st_size)})


class Azure(_Cloud):
    def serve(self, path, fault):
        if self.query("sig") != "right":
            return self.refuse(403, "AuthenticationFailed")
        if self.query("comp") == "list":
            listed = "".join(
                f"<BlobPrefix><Name>{key}</Name></BlobPrefix>"
                if size is None
                else f"<Blob><Name>{key}</Name><Properties><Content-Length>{size}</Content-Length>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                for key, size in self.entries(self.query("prefix"))
            )
            results = f'<EnumerationResults ContainerName="bucket"><Blobs>{listed}</Blobs></EnumerationResults>'
            return self.reply_xml(200, results)
        if not (file := self.server.folder / path.partition("/bucket/")[2]).is_file():
            return self.refuse(404, "BlobNotFound")
        return self.send_file(file, fault, {"x-ms-blob-type": "BlockBlob"})

    def refuse(self, status, code):
        text = f"<Error><Code>{code}</Code><Message>Refused</Message></Error>"
        self.reply_xml(status, text, {"x-ms-error-code": code})


class Hub(_Cloud):
    """The private dataset org/bucket. Its tars are redirected to `server.cdn`, as large files are.

    The query of that address names the range that was asked for, if any, as a signature may.
    Files in gated/ are refused.
    """

    def serve(self, path, fault):
        if self.headers["Authorization"] != "Bearer right":
            return self.reply_json(401, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})
        if "/tree/main" in path:
            folder = path.partition("/tree/main")[2].strip("/")
            if (self.server.folder / folder).is_dir():
                listed = [
                    {"type": "directory" if size is None else "file", "path": key.rstrip("/"), "size": size, "oid": "0"}
                    for key, size in self.entries(folder + "/")
                ]
                return self.reply_json(200, listed)
        elif path.startswith("/api/"):
            return self.reply_json(200, {"id": "org/bucket"})
        elif "/gated/" in path:
            return self.reply(403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "You are not in the list."})
        elif (file := self.server.folder / (key := path.partition("/resolve/main/")[2])).is_file():
            if key.endswith(".tar"):
                query = f"serial={len(self.server.requests)}&range={self.headers['Range'] or ''}"
                return self.reply(302, {"Location": f"{self.server.cdn}/{urllib.parse.quote(key)}?{query}"})
            return self.send_file(file, fault)
        return self.reply_json(404, {"error": "Entry not found"}, {"X-Error-Code": "EntryNotFound"})


class HubFiles(_Cloud):
    """Where the Hub's redirects lead. Addresses with a serial number below `server.oldest_serial` have expired."""

    def serve(self, path, fault):
        has_expired = int(self.query("serial")) < getattr(self.server, "oldest_serial", 0)
        if has_expired or self.query("range") not in ("", self.headers["Range"]):
            return self.reply(403)
        return super().serve(path, fault)
