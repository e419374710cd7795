PYTHON ?= python3
PYTHON38 ?= python3.8
BIN := .venv/bin
PYTEST_ARGS ?= -q -n 2 --dist loadgroup

# keras-hub holds .venv at an older Keras than the one that users without it get.
NEWEST_KERAS := 3.16.0
ON_NEWEST_KERAS := PYTHONPATH="$(CURDIR)/.venv/newest-keras"

.PHONY: demo test test-slow test-backends test-poplar test-transfer test-full-size test-install
.PHONY: lint format docs clean

demo: .venv/.core ## Train the digits recipe.
	$(BIN)/fitrig train digits

test: .venv/.installed ## The quick tests, on Keras 3 with TensorFlow.
	$(BIN)/pytest $(PYTEST_ARGS) -m "not slow and not transfer"

test-slow: .venv/.newest-keras ## Workers, sweeps, kills and other tests that take long.
	$(ON_NEWEST_KERAS) $(BIN)/pytest $(PYTEST_ARGS) -m slow

test-backends: .venv/.backends .venv/.newest-keras ## The library's tests on JAX and on PyTorch.
	$(ON_NEWEST_KERAS) KERAS_BACKEND=jax $(BIN)/pytest $(PYTEST_ARGS) tests/callbacks
	$(ON_NEWEST_KERAS) KERAS_BACKEND=torch $(BIN)/pytest $(PYTEST_ARGS) tests/callbacks

test-poplar: .venv-poplar/.installed ## The library's tests on Python 3.8 with TensorFlow 2.6.
	.venv-poplar/bin/pytest $(PYTEST_ARGS) tests/callbacks

test-transfer: .venv/.installed ## The published ResNet-18, and the slow tests of text.
	$(BIN)/pytest $(PYTEST_ARGS) -m "transfer and not full_size"

test-full-size: .venv/.installed ## The published DistilBERT and BERT. Read CONTRIBUTING.md first.
	$(BIN)/pytest -q -m full_size

test-install: .venv/.installed ## Install from a wheel and from a git URL elsewhere, and run the demo.
	PYTHON=$(PYTHON) bash .ci/check-install

# mypy must see the packages under their installed name.
lint: .venv/.installed ## ruff on all code, and mypy on the source.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/mypy && ln -sfn ../.. .venv/mypy/fitrig
	cd .venv/mypy && ../bin/mypy --config-file fitrig/pyproject.toml -p fitrig.callbacks -p fitrig.training \
		-m fitrig.examples.ipu_resnet

format: .venv/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/.core ## Write the config reference from the schema.
	$(BIN)/python docs/make_config_reference.py

clean:
	rm -rf .venv .venv-poplar .venv-python38 build dist *.egg-info

.venv/.core: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[test,dev,transfer,export]'
	touch $@ .venv/.core

.venv/.newest-keras: .venv/.installed Makefile
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/newest-keras keras==$(NEWEST_KERAS)
	touch $@

.venv/.backends: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt jax torch
	touch $@

# The stock TensorFlow 2.6 stands in for the Poplar SDK's, which is built on it.
.venv-poplar/.installed: setup.cfg constraints.txt
	$(PYTHON38) -m venv .venv-poplar
	.venv-poplar/bin/pip install --quiet --upgrade pip
	.venv-poplar/bin/pip install --quiet -c constraints.txt tensorflow-cpu keras -e '.[test]'
	touch $@
