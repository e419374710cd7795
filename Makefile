PYTHON ?= python3
PYTHON38 ?= python3.8
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
PYTEST_ARGS ?= -q -n 2 --dist loadgroup

# keras-hub holds .venv at an older Keras than the one that users without it get.
NEWEST_KERAS := 3.16.0
ON_NEWEST_KERAS := PYTHONPATH="$(CURDIR)/.venv/newest-keras"
ON_EVERY_BACKEND := tests/callbacks tests/training/api/test_fit_on_every_backend.py \
	tests/training/api/test_validate.py tests/training/api/test_replay.py \
	tests/training/search/test_script.py
# The older Keras shuffles arrays and a PyDataset in another way, so their resumes run on it too.
INPUTS := tests/callbacks/compat/test_inputs.py

.PHONY: demo test test-slow test-backends test-poplar test-transfer test-install
.PHONY: lint format docs clean

demo: .venv/.core ## Train the digits recipe.
	$(BIN)/fitrig train digits

test: .venv/.installed ## The quick tests, on Keras 3 with TensorFlow.
	$(BIN)/pytest $(PYTEST_ARGS) -m "not slow and not transfer"

test-slow: .venv/.newest-keras ## Workers, sweeps, kills and other tests that take long.
	$(ON_NEWEST_KERAS) $(BIN)/pytest $(PYTEST_ARGS) -m slow

test-backends: .venv/.backends .venv/.newest-keras ## The library's tests on JAX and on PyTorch.
	$(ON_NEWEST_KERAS) KERAS_BACKEND=jax $(BIN)/pytest $(PYTEST_ARGS) $(ON_EVERY_BACKEND)
	$(ON_NEWEST_KERAS) KERAS_BACKEND=torch $(BIN)/pytest $(PYTEST_ARGS) $(ON_EVERY_BACKEND)
	KERAS_BACKEND=jax $(BIN)/pytest $(PYTEST_ARGS) $(INPUTS) -k "arrays or PyDataset"
	KERAS_BACKEND=torch $(BIN)/pytest $(PYTEST_ARGS) $(INPUTS) -k "arrays or PyDataset"
	$(BIN)/pytest $(PYTEST_ARGS) $(INPUTS) -k DataLoader

test-poplar: .venv-poplar/.installed ## The library's tests on Python 3.8 with TensorFlow 2.6.
	.venv-poplar/bin/pytest $(PYTEST_ARGS) tests/callbacks

test-transfer: .venv/.installed ## The published BERT, DistilBERT and ResNet-18; slow tests of text.
	$(BIN)/pytest $(PYTEST_ARGS) -m transfer

test-install: .venv/.uv ## Install from a wheel and from a git URL elsewhere, and run the demo.
	PYTHON=$(PYTHON) UV="$(CURDIR)/$(BIN)/uv" bash .ci/check-install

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

# The tests need gigabytes of packages, on which pip spends minutes.
.venv/.uv:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt uv
	touch $@

.venv/.installed: .venv/.uv setup.cfg constraints.txt
	$(INSTALL) -p .venv -c constraints.txt -e '.[test,dev,transfer,export]'
	touch $@ .venv/.core

.venv/.newest-keras: .venv/.installed Makefile
	$(INSTALL) -p .venv --no-deps --target .venv/newest-keras keras==$(NEWEST_KERAS)
	touch $@

.venv/.backends: .venv/.installed
	$(INSTALL) -p .venv -c constraints.txt jax torch torchdata orbax-checkpoint
	touch $@

# The stock TensorFlow 2.6 stands in for the Poplar SDK's, which is built on it.
.venv-poplar/.installed: .venv/.uv setup.cfg constraints.txt
	$(PYTHON38) -m venv .venv-poplar
	$(INSTALL) -p .venv-poplar -c constraints.txt tensorflow-cpu keras -e '.[test]'
	touch $@
