"""Follows the tutorial in an empty folder, and compares what is printed with what the page shows."""

import re
import shlex
from pathlib import Path

from support.processes import free_port, output, torchrun
from support.sets import ROOT

from streamload.cli import app

PAGE = ROOT / "docs/start/train-a-first-model.md"


def blocks(kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)


def test_the_tutorial_stops_and_resumes_as_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_recordings, (script,) = blocks("python")[0], blocks("py")
    exec(make_recordings, {})
    for line in blocks("console")[0].splitlines():
        assert not app(shlex.split(line)[2:], standalone_mode=False)
    Path("train.py").write_text(script)

    runs = list(zip(blocks("bash"), blocks("text"), strict=True))
    assert len(runs) == 2
    for command, shown in runs:
        program, standalone, *arguments = shlex.split(command)
        assert (program, standalone) == ("torchrun", "--standalone")  # which needs a host name that resolves
        with torchrun("--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments) as process:
            printed = output(process)
        assert re.findall(r"^(?:epoch|stopped|resumed) .*", printed, re.MULTILINE) == shown.splitlines(), printed
