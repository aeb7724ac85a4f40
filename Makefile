# Without bytecode, each process that a test starts would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
WHEEL := .venv-wheel
LOWEST := .venv-lowest
NEWEST := .venv-3.14
SITE := .venv-docs
NATIVE := $(wildcard src/feedline/native/*.[ch])
METADATA := pyproject.toml setup.py src/feedline/_versions.py
SOURCE := $(METADATA) $(shell find src/feedline -name '*.py') $(NATIVE)
PYTEST := -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
TORCH := torch==2.13.0
# These pin an older torch or NumPy, or bring in torchvision, so they are installed without their dependencies.
STREAMING := mosaicml-streaming==0.13.0
MEGATRON := megatron-core==0.16.1
COMPOSER := composer==0.32.1 torch_optimizer==0.3.0 pytorch_ranger==0.1.1 llm-foundry==0.22.0
TORCHTITAN := torchtitan==0.4.0 attn-gym==0.0.17 spmd_types==0.3.1 torch_remat==0.2.2
LITDATA := litdata==0.2.76
BENCHMARKS := long_rows cold startup mixing memory samplers stores hub tokenizing packing scans bucketing \
	images tars trainer training

# What the tests import beside the extras and Streaming.
TEST_TOOLS := pytest pytest-xdist 'moto[server]' omegaconf polars scipy catalogue psutil python-snappy zstd
# These need later versions of the other libraries than the lowest, so they are laid over $(VENV) instead.
FRAMEWORKS := accelerate lightning ray transformers

.PHONY: demo test test-slow test-wheel test-frameworks test-lowest test-3.14 lint docs fuzz bench clean

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) --ignore tests/frameworks -m 'not slow'

test-slow: $(VENV)/.dev
	$(BIN)/python $(PYTEST) --ignore tests/frameworks -m slow

test-wheel: $(WHEEL)/.ready
	$(WHEEL)/bin/python $(PYTEST) tests/dataset/text tests/native tests/order/test_golden.py

test-frameworks: $(VENV)/.frameworks
	$(BIN)/python $(PYTEST) tests/frameworks

test-lowest: $(LOWEST)/.ready $(VENV)/.frameworks
	$(LOWEST)/bin/python $(PYTEST) -m 'not slow' @tests/lowest.txt
	PYTHONPATH=$(CURDIR)/$(LOWEST)/frameworks $(BIN)/python $(PYTEST) @tests/frameworks/lowest.txt
	PYTHONPATH=$(CURDIR)/$(LOWEST)/lightning-2.4 $(BIN)/python -m pytest tests/frameworks/old_lightning.py

test-3.14: $(NEWEST)/.ready
	$(NEWEST)/standard/bin/python $(PYTEST) -m 'not slow' @tests/python-3.14.txt
	$(NEWEST)/free-threaded/bin/python -m pytest -W 'ignore:The global interpreter lock' \
		tests/free_threaded.py tests/native tests/order/test_golden.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# The site has the repository's own layout, so that a link leads to the same place in both.
docs: $(SITE)/.ready
	rm -rf $(SITE)/pages
	mkdir $(SITE)/pages
	cp -R README.md CHANGELOG.md LICENSE docs examples $(SITE)/pages
	NO_MKDOCS_2_WARNING=1 $(SITE)/bin/mkdocs build --strict

fuzz:
	PYTHON=$(PYTHON) fuzz/run

bench: $(PEERS)/.ready $(WHEEL)/.ready
	$(PEERS)/bin/python benchmarks/throughput.py --write
	for name in $(BENCHMARKS); do $(PEERS)/bin/python benchmarks/$$name.py || exit; done
	for name in raw_text raw_text_store; do PYTHONPATH=$(PEERS)/tokenizers-1 $(PEERS)/bin/python benchmarks/$$name.py || exit; done
	$(WHEEL)/bin/python benchmarks/tokenizing.py

clean:
	rm -rf $(VENV) $(PEERS) $(WHEEL) $(LOWEST) $(NEWEST) $(SITE) site build src/*.egg-info src/feedline/native/*.so benchmarks/.data

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: $(METADATA) $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tools: requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps $(STREAMING) $(MEGATRON)
	touch $@

$(VENV)/.dev: $(VENV)/.package $(VENV)/.tools
	touch $@

$(VENV)/.frameworks: tests/frameworks/requirements.txt $(VENV)/.dev
	$(BIN)/pip install --quiet --requirement $<
	$(BIN)/pip install --quiet --no-deps $(COMPOSER) $(TORCHTITAN)
	touch $@

# What a new user gets: the wheel, with the newest versions that its extras allow. transformers would hold tokenizers at 0.x.
$(WHEEL)/.ready: $(SOURCE)
	$(PYTHON) -m venv --clear $(WHEEL)
	rm -rf build
	$(WHEEL)/bin/pip wheel --quiet --no-deps --wheel-dir $(WHEEL)/dist .
	$(WHEEL)/bin/pip install --quiet $(TORCH)
	$(WHEEL)/bin/pip install --quiet "$$(echo $(WHEEL)/dist/*.whl)[arrow,text,torch]" pytest pytest-xdist
	$(WHEEL)/bin/python -c 'import tokenizers; assert not tokenizers.__version__.startswith("0.")'
	touch $@

# Each library at exactly its bound. uv saves minutes here, but only pip may install torch, lest it be a CUDA build.
$(LOWEST)/.ready: UV = $(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/pins.txt
$(LOWEST)/.ready: $(METADATA) $(NATIVE)
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --no-compile $(TORCH) uv
	$(PYTHON) -c 'import runpy; print(*map("==".join, runpy.run_path("src/feedline/_versions.py")["LOWEST"].items()), sep="\n")' \
		>$(LOWEST)/pins.txt
	$(UV) $(TEST_TOOLS) --editable '.[array-record,audio,cloud,delta,fsspec,grain,hub,images,jax,lance,plot,s3,text]'
	$(UV) --no-deps $(STREAMING)
	$(UV) --no-deps --target $(LOWEST)/frameworks $(FRAMEWORKS)
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --no-deps --target $(LOWEST)/lightning-2.4 lightning==2.4.0
	touch $@

# It needs micromamba. torch is left out, as its builds for this Python bring gigabytes of CUDA.
# brotli has no free-threaded wheel, and takes minutes to compile with optimisation.
$(NEWEST)/.ready: UV = $(NEWEST)/standard/bin/uv pip install --quiet
$(NEWEST)/.ready: $(SOURCE)
	rm -rf $(NEWEST) build
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(NEWEST)/standard python-gil=3.14 uv
	micromamba create --quiet --yes --channel conda-forge --prefix $(CURDIR)/$(NEWEST)/free-threaded python-freethreading=3.14
	$(UV) --python $(NEWEST)/standard --reinstall-package feedline $(TEST_TOOLS) '.[array-record,images,lance,s3,text]'
	$(UV) --python $(NEWEST)/standard --no-deps $(STREAMING)
	CFLAGS=-O0 $(UV) --python $(NEWEST)/free-threaded --reinstall-package feedline pytest .
	touch $@

$(SITE)/.ready:
	$(PYTHON) -m venv $(SITE)
	$(SITE)/bin/pip install --quiet 'mkdocs<2' mkdocs-material 'mkdocstrings[python]' ruff
	touch $@

$(PEERS)/.ready: benchmarks/requirements.txt $(METADATA) $(NATIVE)
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(TORCH)
	$(PEERS)/bin/pip install --quiet --requirement benchmarks/requirements.txt --editable .
	$(PEERS)/bin/pip install --quiet --no-deps $(STREAMING) $(LITDATA)
	$(PEERS)/bin/pip install --quiet --no-deps --upgrade --target $(PEERS)/tokenizers-1 'tokenizers>=1'
	touch $@
