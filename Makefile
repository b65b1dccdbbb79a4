PYTHON ?= python3
RANKS ?= 2
PORT ?= 29517
BIN := .venv/bin

.PHONY: demo test lint docs

demo: .venv/.runtime
	$(BIN)/python examples/make_corpus.py data/demo
	$(BIN)/streamload convert data/demo/train.jsonl data/demo/shards/train --overwrite
	$(BIN)/streamload convert data/demo/valid.jsonl data/demo/shards/valid --overwrite
	$(BIN)/torchrun --nproc-per-node $(RANKS) --master-addr 127.0.0.1 --master-port $(PORT) \
		examples/train_ctc.py data/demo/shards/train data/demo/shards/valid

test: .venv/.dev
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Any warning fails the build: a broken link or anchor, a page that index.md lacks, or a malformed docstring.
docs: .venv/.dev
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/site

# The pinned torch is for development. An install without make takes any version that pyproject.toml allows.
# Each install also builds the two kernels, next to their sources.
.venv/.runtime: pyproject.toml $(wildcard streamload/audio/*/*_kernel.c)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f streamload/audio/*/*_kernel.*.so
	$(BIN)/pip install --quiet torch==2.13.0 --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@
