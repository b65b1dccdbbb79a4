"""Runs the docs' `python` and `console` blocks. Those marked `py` or `bash` need a cluster or a server."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import soundfile
import torch
import webdataset
from support.sets import RATE, ROOT, lengths, make_corpus, signal

import streamload
from streamload.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with everything that the docs' paths name."""
    folder = tmp_path_factory.mktemp("project")
    for name, count in (("train", 120), ("dev", 10)):
        make_corpus(folder / "data" / name, lengths(count, 1, 4), name)
    for name, corpus in (("train", "train"), ("dev", "dev"), ("musan", "dev"), ("rirs", "dev")):
        streamload.convert(folder / "data" / corpus, folder / "shards" / name, jobs=1)
    (folder / "corrections.txt").write_text("train0000 corrected\n")
    (folder / "meetings").mkdir()
    soundfile.write(folder / "meetings/a.wav", signal("a", 60), RATE)
    (folder / "meetings/train.rttm").write_text("SPEAKER a 1 1.0 20.0 <NA> <NA> ann <NA> <NA>\n")
    (folder / "meetings/train.uem").write_text("a 1 0 50\n")
    (folder / "old").mkdir()
    for number in range(128):
        with webdataset.TarWriter(str(folder / f"old/train-{number:03d}.tar")) as sink:
            sink.write({"__key__": str(number), "wav": (folder / "data/dev/dev0000.wav").read_bytes(), "txt": "a"})
    return folder


class Model(torch.nn.Linear):
    def forward(self, audio, lengths, texts):
        assert len(audio) == len(lengths) == len(texts)
        return super().forward(audio[:, :1]).sum()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    if page.name == "icefall.md":  # its conversion needs a recipe's cuts
        streamload.convert("data/train", "shards/train", features="fbank", audio="none", overwrite=True)
    elif page.name in ("README.md", "converting.md"):
        shutil.rmtree("shards")
    model = Model(1, 1)
    names = {
        "__name__": "__main__",
        "epochs": 1,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "scheduler": None,
    }
    assert {"icefall.md", "wenet.md", "trainers.md", "converting.md"} <= {page.name for page in PAGES}
    for kind, code in BLOCK.findall(page.read_text()):
        if kind == "python":
            exec(compile(code, page, "exec"), names)
        elif page.name not in ("icefall.md", "wenet.md", "trainers.md"):  # tests/integrations runs their examples
            for line in code.splitlines():
                prompt, program, *arguments = shlex.split(line, comments=True)
                assert (prompt, program) == ("$", "streamload")
                assert not app(arguments, standalone_mode=False)


@pytest.mark.parametrize("page", ["README.md", "docs/training.md"])
def test_the_first_loops_run_as_scripts_under_forkserver(page, project, tmp_path):
    """That is how Python 3.14 starts workers."""
    code = next(code for kind, code in BLOCK.findall((ROOT / page).read_text()) if kind == "python")
    given = "model = torch.nn.Identity(); model.forward = print; epochs, optimizer, scheduler = 1, None, None"
    start = (
        "multiprocessing.set_start_method('forkserver', force=True); multiprocessing.set_forkserver_preload(['torch'])"
    )
    (tmp_path / "train.py").write_text(f"import multiprocessing, torch; {start}; {given}\n{code}\nprint(__name__)")
    run = subprocess.run(
        [sys.executable, tmp_path / "train.py"], cwd=project, capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0 and "__mp_main__" in run.stdout, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name_and_option():
    """An option counts only as a word of its own, in code, in the section or row of its name."""
    text = (ROOT / "docs/reference.md").read_text()
    for name in streamload.__all__:
        entry = re.search(rf"^## `{name}\(.*?(?=^## )|^\| `{name}\b[^\n]*", text, re.MULTILINE | re.DOTALL)
        assert entry, name
        if name not in ("convert", "index", "relabel", "verify") and not name.endswith("Error"):
            words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", entry[0]))))
            assert set(inspect.signature(getattr(streamload, name)).parameters) <= words, name


def test_files_that_the_docs_name_exist():
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    ours = [name for name in named if (ROOT / "streamload" / name.split("/")[0]).is_dir()]
    assert len(ours) > 5 and not [name for name in ours if not (ROOT / "streamload" / name).exists()]
