"""Files on the Hugging Face Hub, which limits how often it may be asked where a file lies.

It answers with a signed address on another host. That is kept, and serves until it is refused.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

from streamload.storage.remote.failures import Failure
from streamload.storage.remote.http import MAX_REDIRECTS, Address, HttpClient
from streamload.storage.remote.pin import Pin, Replaced


@dataclass
class Download:
    """Where one file lies. The threads of a process share it, and only one of them asks."""

    address: Address | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class HubClient(HttpClient):
    def __init__(self, download: Download, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._download = download

    def _get(self, hub: Address, byte_range: str, pin: Pin) -> Any:
        address = self._kept(hub, refused=None)
        try:
            return self._follow(address, byte_range, pin)[0]
        except (Failure, FileNotFoundError, Replaced) as error:
            if isinstance(error, Failure) and not error.is_final:
                raise  # an outage there is no reason to use up the Hub's limit
        return self._follow(self._kept(hub, refused=address), byte_range, pin)[0]

    def _kept(self, hub: Address, refused: Address | None) -> Address:
        download = self._download
        if not download.lock.acquire(timeout=self._timeout):
            raise TimeoutError("timed out")
        try:
            if download.address is None or download.address is refused:
                download.address = self._resolve(hub)
            return download.address
        finally:
            download.lock.release()

    def _resolve(self, address: Address) -> Address:
        """The first address off the Hub. No range is named, so that the signature fits any."""
        hub = address.origin
        for _ in range(MAX_REDIRECTS):
            _, target = self._send("HEAD", address, {})
            address = target or address
            if not target or target.origin != hub:
                break
        return address
