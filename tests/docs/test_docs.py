"""Runs the docs' `python` and `console` blocks. Those marked `py` or `bash` need a cluster or a server.

`make docs` checks the links.
"""

import ast
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import soundfile
import torch
import torch.distributed as dist
import webdataset
from support.processes import run_ranks
from support.sets import RATE, ROOT, lengths, make_corpus, signal, write_manifest

import streamload
from streamload.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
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
    segments = [
        {"audio": "../meetings/a.wav", "offset": at, "duration": 4, "text": "a", "lang": "en" if at % 15 else "de"}
        for at in range(0, 60, 5)
    ]
    talks = write_manifest(folder / "data/talks.jsonl", segments)
    streamload.convert(talks, folder / "shards/world", jobs=1)
    (folder / "old").mkdir()
    for number in range(128):
        with webdataset.TarWriter(str(folder / f"old/train-{number:03d}.tar")) as sink:
            sink.write({"__key__": str(number), "wav": (folder / "data/dev/dev0000.wav").read_bytes(), "txt": "a"})
    return folder


class Model(torch.nn.Linear):
    def forward(self, audio, lengths, texts):
        assert len(audio) == len(lengths) == len(texts)
        return super().forward(audio[:, :1]).sum()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_the_code_runs(page, project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    if page.stem == "switch-an-icefall-recipe":  # its conversion needs a recipe's cuts
        streamload.convert("data/train", "shards/train", features="fbank", audio="none", overwrite=True)
    elif page.stem in ("README", "index-a-corpus", "convert-a-corpus"):
        shutil.rmtree("shards")
    names = {"__name__": "__main__", "epochs": 1, "model": Model(1, 1)}
    for kind, code in BLOCK.findall(page.read_text()):
        if kind == "python":
            exec(compile(code, page, "exec"), names)
        elif not page.stem.endswith("-recipe"):  # these commands read a recipe's own data
            for line in code.splitlines():
                prompt, program, *arguments = shlex.split(line, comments=True)
                assert (prompt, program) == ("$", "streamload")
                assert not app(arguments, standalone_mode=False)


def first_block(page, kind="python"):
    return re.search(rf"^```{kind}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)[1]


@pytest.mark.parametrize("page", ["README.md", "docs/training/write-the-loop.md"])
def test_the_first_loops_run_as_scripts_under_forkserver(page, project, tmp_path):
    """That is how Python 3.14 starts workers."""
    given = "model, epochs = lambda *batch: torch.ones((), requires_grad=True), 1"
    start = (
        "multiprocessing.set_start_method('forkserver', force=True); multiprocessing.set_forkserver_preload(['torch'])"
    )
    script = f"import multiprocessing, torch; {start}; {given}\n{first_block(page)}\nprint(__name__)"
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "shards").symlink_to(project / "shards")
    run = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0 and "__mp_main__" in run.stdout, run.stderr


def test_the_recommended_loop_resumes_to_the_same_weights(project, tmp_path, monkeypatch):
    code = first_block("docs/training/write-the-loop.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").symlink_to(project / "shards")

    def train(code, seed=0):
        torch.manual_seed(seed)
        exec(code, names := {"__name__": "__main__"})
        return names["model"].weight

    unbroken = train(code)
    os.remove("checkpoint.pt")
    with pytest.raises(SystemExit):
        train(code + " " * 16 + "raise SystemExit")  # just after the first checkpoint
    assert train(code, seed=1).equal(unbroken)  # with another seed, a run that starts over ends elsewhere


def train_with_virtual_ranks(rank, project):
    os.chdir(project)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 1))
    names = {"streamload": streamload, "contextlib": contextlib, "dist": dist, "epochs": 1, "model": model}
    names["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.1)
    names["summed_loss"] = lambda model, batch: (model(batch["audio"][:, :100]) - 1).square().sum()
    before = model.module.weight.clone()
    exec(first_block("docs/training/keep-steps-on-any-ranks.md", "py"), names)
    return (model.module.weight - before).detach()


def test_the_loop_for_virtual_ranks_trains_alike_on_one_rank_and_on_two(project):
    alone, shared = (run_ranks(train_with_virtual_ranks, ranks, project)[0] for ranks in (1, 2))
    assert alone.abs().max() > 1e-3 and torch.allclose(alone, shared, atol=1e-5)


def test_a_reader_that_is_added_as_described_converts(project, tmp_path):
    page = "docs/internals/contribute.md"
    package = shutil.copytree(ROOT / "streamload", tmp_path / "streamload")
    (package / "corpora/formats/arrows.py").write_text(first_block(page))
    table = package / "corpora/registry.py"
    entry = "from streamload.corpora.formats.arrows import read_arrows\n_READERS = {" + first_block(page, "py")
    table.write_text(table.read_text().replace("_READERS = {", entry))
    shutil.copy(project / "data/dev/dev0000.wav", tmp_path / "a.wav")
    (tmp_path / "list.txt").write_text("a.wav => good morning\nno arrow\n")

    arguments = "-m streamload convert list.txt out --format arrows --on-error skip --jobs 1".split()  # noqa: SIM905
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, timeout=120)
    assert [(sample["id"], sample["text"]) for sample in streamload.ShardSet(tmp_path / "out")] == [
        ("a.wav", "good morning")
    ]
    assert "list.txt:2" in (tmp_path / "out/skipped.jsonl").read_text()


def test_the_quoted_error_messages_are_in_the_code():
    """The page writes … for each value of an f-string."""
    texts = []
    for file in (ROOT / "streamload").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.JoinedStr):
                texts.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/start/fix-an-error.md").read_text(), re.MULTILINE)
    assert len(quoted) > 10
    assert not [message for message in quoted if not any(message in text for text in texts)]


def test_the_reference_lists_every_public_name():
    """tests/test_package.py checks that their docstrings describe every option."""
    listed = re.findall(r":: streamload\.(\w+)$", (ROOT / "docs/reference/python.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(streamload.__all__)


def test_files_that_the_docs_name_exist():
    named = {name for page in PAGES for name in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    ours = [name for name in named if (ROOT / "streamload" / name.split("/")[0]).is_dir()]
    assert len(ours) > 5 and not [name for name in ours if not (ROOT / "streamload" / name).exists()]
