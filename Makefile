PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
WHEEL := .venv-wheel
NATIVE := $(wildcard src/feedline/native/*.[ch])
TORCH := torch==2.13.0
# These pin an older torch or NumPy, or bring in torchvision, so they are installed without their dependencies.
STREAMING := mosaicml-streaming==0.13.0
MEGATRON := megatron-core==0.16.1
COMPOSER := composer==0.32.1 torch_optimizer==0.3.0 pytorch_ranger==0.1.1 llm-foundry==0.22.0
LITDATA := litdata==0.2.76
BENCHMARKS := cold startup mixing memory samplers stores hub tokenizing packing images trainer training

.PHONY: demo test test-wheel test-frameworks lint fuzz bench clean

demo: $(VENV)/.package
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --ignore tests/frameworks

test-wheel: $(WHEEL)/.ready
	$(WHEEL)/bin/python -m pytest tests/dataset/text tests/native tests/order/test_golden.py

test-frameworks: $(VENV)/.frameworks
	$(BIN)/python -m pytest tests/frameworks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

fuzz:
	PYTHON=$(PYTHON) fuzz/run

bench: $(PEERS)/.ready $(WHEEL)/.ready
	$(PEERS)/bin/python benchmarks/throughput.py --write
	for name in $(BENCHMARKS); do $(PEERS)/bin/python benchmarks/$$name.py || exit; done
	$(WHEEL)/bin/python benchmarks/tokenizing.py

clean:
	rm -rf $(VENV) $(PEERS) $(WHEEL) build src/*.egg-info src/feedline/native/*.so benchmarks/.data

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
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
	$(BIN)/pip install --quiet --no-deps $(COMPOSER)
	touch $@

# What a new user gets: the wheel, with the newest versions that its extras allow. transformers would hold tokenizers at 0.x.
$(WHEEL)/.ready: pyproject.toml setup.py $(shell find src/feedline -name '*.py') $(NATIVE)
	$(PYTHON) -m venv --clear $(WHEEL)
	rm -rf build
	$(WHEEL)/bin/pip wheel --quiet --no-deps --wheel-dir $(WHEEL)/dist .
	$(WHEEL)/bin/pip install --quiet $(TORCH)
	$(WHEEL)/bin/pip install --quiet "$$(echo $(WHEEL)/dist/*.whl)[arrow,text,torch]" pytest
	$(WHEEL)/bin/python -c 'import tokenizers; assert not tokenizers.__version__.startswith("0.")'
	touch $@

$(PEERS)/.ready: benchmarks/requirements.txt pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet $(TORCH)
	$(PEERS)/bin/pip install --quiet --requirement benchmarks/requirements.txt --editable .
	$(PEERS)/bin/pip install --quiet --no-deps $(STREAMING) $(LITDATA)
	touch $@
