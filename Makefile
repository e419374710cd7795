PYTHON ?= python3
PYTHON38 ?= python3.8
BIN := .venv/bin
PYTEST_ARGS ?= -q -n 2 --dist loadgroup

.PHONY: demo test test-backends test-poplar test-transfer test-install lint format clean

demo: .venv/.installed ## Train the digits recipe.
	$(BIN)/fitrig train digits

test: .venv/.installed ## All tests, on Keras 3 with TensorFlow.
	$(BIN)/pytest $(PYTEST_ARGS)

test-backends: .venv/.backends ## The library's tests on JAX and on PyTorch.
	KERAS_BACKEND=jax $(BIN)/pytest $(PYTEST_ARGS) tests/callbacks
	KERAS_BACKEND=torch $(BIN)/pytest $(PYTEST_ARGS) tests/callbacks

test-poplar: .venv-poplar/.installed ## The library's tests on Python 3.8 with TensorFlow 2.6.
	.venv-poplar/bin/pytest $(PYTEST_ARGS) tests/callbacks

test-transfer: .venv-transfer/.installed ## The hf:// presets, on the Keras that keras-hub works with.
	HF_HUB_DISABLE_TELEMETRY=1 .venv-transfer/bin/pytest -q tests/transfer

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

clean:
	rm -rf .venv .venv-poplar .venv-transfer build dist *.egg-info

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[test,dev]'
	touch $@

.venv/.backends: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt jax torch
	touch $@

.venv-transfer/.installed: setup.cfg constraints-transfer.txt
	$(PYTHON) -m venv .venv-transfer
	.venv-transfer/bin/pip install --quiet -c constraints-transfer.txt pytest pytest-xdist -e '.[transfer]'
	touch $@

# The stock TensorFlow 2.6 stands in for the Poplar SDK's, which is built on it.
.venv-poplar/.installed: setup.cfg constraints.txt
	$(PYTHON38) -m venv .venv-poplar
	.venv-poplar/bin/pip install --quiet --upgrade pip
	.venv-poplar/bin/pip install --quiet -c constraints.txt tensorflow-cpu keras -e '.[test]'
	touch $@
