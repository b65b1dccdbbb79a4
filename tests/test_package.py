import ast
import inspect
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.sets import ROOT, make_corpus

import streamload

PACKAGE = ROOT / "streamload"
LAYERS = "audio storage shards corpora converting sampling pipeline loading distributed report integrations cli".split()  # noqa: SIM905


def folders_imported_by(layer):
    files, names = list((PACKAGE / layer).rglob("*.py")), set()
    assert len(files) > 1
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
            assert not [name for name in names if name.startswith("streamload.") and "._" in name]
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("streamload.")} & set(LAYERS)


def test_a_folder_imports_only_those_above_it_and_nothing_private():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for depth, layer in enumerate(LAYERS):
        assert folders_imported_by(layer) <= set(LAYERS[: depth + 1]), layer
    assert folders_imported_by("sampling") == {"sampling"}
    assert "pipeline" in folders_imported_by("loading")


def test_the_architecture_page_lists_the_folders_in_that_order():
    page = (ROOT / "docs/internals/find-your-way-in-the-code.md").read_text()
    assert re.findall(r"^\| `(\w+)/`", page, re.MULTILINE) == LAYERS


def test_public_names_explain_themselves_in_an_editor():
    for name in streamload.__all__:
        value = getattr(streamload, name)
        assert len(value.__doc__) > 50 and "docs/" not in value.__doc__, name
        if not name.endswith("Error"):
            for parameter in inspect.signature(value).parameters:
                assert re.search(rf"\b{parameter}\b", value.__doc__), (name, parameter)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_built_wheel_works_outside_the_checkout(tmp_path, has_compiler):
    if has_compiler and not shutil.which("cc"):
        pytest.skip("no C compiler is installed")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "streamload", source / "streamload", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)} | ({} if has_compiler else {"CC": str(tmp_path / "none")})
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True, timeout=120
        ).stdout

    run(sys.executable, "-m", "build", "--no-isolation", source)  # a source archive, and from that the wheel
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, *source.glob("dist/*.whl"))
    run(site / "bin/streamload", "convert", make_corpus(tmp_path / "corpus", [0.5, 1.0]), "shards")
    code = "import streamload as s; print(s.__file__, s.Fbank()(s.ShardSet('shards')['utt0001']['audio'], 16000).shape)"
    assert run(sys.executable, "-c", code) == f"{site}/streamload/__init__.py (100, 80)\n"
    report = run(site / "bin/streamload", "bench", "shards", "--workers", "1", "--features", "fbank")
    assert f"Fbank and Mel use {'the compiled kernel' if has_compiler else 'numpy'}," in report
    assert f"FLAC is decoded by {'the compiled kernel' if has_compiler else 'miniaudio'}," in report
    assert "Opus is decoded by libopus." in report
    assert (site / "streamload/py.typed").exists()
