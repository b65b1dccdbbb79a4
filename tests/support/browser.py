"""Headless Chromium, driven over its DevTools pipe: messages of JSON, each ended by a zero byte."""

import contextlib
import itertools
import json
import os
import signal
import subprocess

_FLAGS = (
    "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --disable-sync --mute-audio "
    "--disable-background-networking --disable-component-update --disable-features=IsolateSandboxedIframes"
)


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._unread = process, itertools.count(1), b""
        self._session, self._events = {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        command = {"id": number, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1(1 << 20)
            assert data, "Chromium has ended"
            self._unread += data
        text, self._unread = self._unread.split(b"\0", 1)
        self._events.append(json.loads(text))
        return self._events[-1]

    def events(self, method):
        """Those since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") == method]

    def open(self, path, width=1280, height=800):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.events("Page.loadEventFired"):
            self._receive()

    def run(self, script):
        """The value of a script in the page or, if that has a frame, in the frame."""
        tree = self.call("Page.getFrameTree")["frameTree"]
        frame = tree.get("childFrames", [tree])[0]["frame"]["id"]
        context = self.call("Page.createIsolatedWorld", frameId=frame)["executionContextId"]
        options = {"awaitPromise": True, "returnByValue": True, "userGesture": True}
        answer = self.call("Runtime.evaluate", expression=script, contextId=context, **options)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")


@contextlib.contextmanager
def chromium_tab(program, profile):
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    # Chromium reads from descriptor 3 and writes to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Tab(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
