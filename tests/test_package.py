import ast
import os
import shutil
import subprocess
import sys

from support import ROOT, make_corpus

LAYERS = [
    "audio",
    "storage",
    "corpora",
    "shards",
    "converting",
    "sampling",
    "loading",
    "distributed",
    "integrations",
    "cli",
]


def test_a_folder_imports_only_those_above_it():
    for depth, layer in enumerate(LAYERS):
        for path in (ROOT / "streamload" / layer).glob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            assert not {f"streamload.{below}" for below in LAYERS[depth + 1 :]} & {
                ".".join(m.split(".")[:2]) for m in modules
            }, path


def test_a_built_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "streamload", source / "streamload")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True, timeout=120
        ).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *source.glob("dist/*.whl"))
    run(site / "bin/streamload", "convert", make_corpus(tmp_path / "corpus", [0.5, 1.0]), "shards")
    code = "import streamload as s; (batch,) = s.Loader(s.ShardDataset('shards', max_duration=5))"
    code += "; print(s.__file__, batch['audio'].shape)"
    assert run(sys.executable, "-c", code) == f"{site}/streamload/__init__.py torch.Size([2, 16000])\n"
    assert (site / "streamload/py.typed").exists()
