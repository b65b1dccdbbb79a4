"""A real object store on loopback, for the remote tests."""

import contextlib
import os
import socket
import subprocess

from support import free_port, wait_until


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
