PYTHON ?= python3
PYTHON38 ?= python3.8
PYTHON310 ?= python3.10
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
PYTEST_ARGS ?= -q -n 2 --dist loadgroup

# keras-hub holds .venv at an older Keras than the one that users without it get.
NEWEST_KERAS := 3.16.0
ON_NEWEST_KERAS := PYTHONPATH="$(CURDIR)/.venv/newest-keras"
ON_EVERY_BACKEND := tests/callbacks tests/training/api/test_fit_on_every_backend.py \
	tests/training/api/test_validate.py tests/training/api/test_data_sets.py \
	tests/training/api/test_replay.py tests/training/api/test_load_run.py \
	tests/training/search/test_script.py tests/test_examples.py tests/test_scripts.py
# The older Keras shuffles arrays and a PyDataset in another way, so their resumes run on it too.
INPUTS := tests/callbacks/compat/test_inputs.py

.PHONY: demo test test-slow test-backends test-poplar test-transfer test-install test-gpu
.PHONY: lint format docs clean

demo: .venv/.core ## Train the digits recipe.
	$(BIN)/fitrig train digits

test: .venv/.installed ## The quick tests, on Keras 3 with TensorFlow.
	$(BIN)/pytest $(PYTEST_ARGS) -m "not slow and not transfer"

test-slow: .venv/.newest-keras ## Workers, sweeps, kills and other tests that take long.
	$(ON_NEWEST_KERAS) $(BIN)/pytest $(PYTEST_ARGS) -m "slow and not transfer"

test-backends: .venv-light/.installed .venv/.backends .venv/.newest-keras ## JAX and PyTorch.
	for backend in jax torch; do export KERAS_BACKEND=$$backend; \
		$(ON_NEWEST_KERAS) .venv-light/bin/pytest $(PYTEST_ARGS) $(ON_EVERY_BACKEND) -m "not tf_data" && \
		$(ON_NEWEST_KERAS) $(BIN)/pytest $(PYTEST_ARGS) $(ON_EVERY_BACKEND) -m tf_data && \
		$(BIN)/pytest $(PYTEST_ARGS) $(INPUTS) -k "arrays or PyDataset" || exit; \
	done
	$(BIN)/pytest $(PYTEST_ARGS) $(INPUTS) -k DataLoader

test-poplar: .venv-poplar/.installed ## The library's tests on Python 3.8 with TensorFlow 2.6.
	.venv-poplar/bin/pytest $(PYTEST_ARGS) tests/callbacks

test-transfer: .venv/.installed ## The published BERT, DistilBERT and ResNet-18; slow tests of text.
	$(BIN)/pytest $(PYTEST_ARGS) -m transfer

test-install: .venv/.uv ## Install from a wheel and from a git URL elsewhere, and run the README.
	PYTHON=$(PYTHON) PYTHON310=$(PYTHON310) UV="$(CURDIR)/$(BIN)/uv" bash .ci/check-install

test-gpu: ## The main paths and two benchmarks on this machine's accelerator, in the active Python.
	$(PYTHON) benchmarks/accelerator.py

# mypy must see the packages under their installed name.
lint: .venv/.installed ## ruff on all code, and mypy on the source.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/mypy && ln -sfn ../.. .venv/mypy/fitrig
	cd .venv/mypy && ../bin/mypy --config-file fitrig/pyproject.toml -p fitrig.callbacks -p fitrig.training \
		-p fitrig.examples

format: .venv/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/.installed ## Write the references of the config and of the API.
	$(BIN)/python docs/make_api_reference.py
	$(BIN)/python docs/make_config_reference.py

clean:
	rm -rf .venv .venv-* build dist *.egg-info light/build light/*.egg-info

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
	$(INSTALL) -p .venv -c constraints.txt jax torch torchdata
	touch $@

# fitrig-light, and so no TensorFlow. One example takes its data from scikit-learn.
.venv-light/.installed: .venv/.uv setup.cfg light/setup.py constraints.txt
	$(PYTHON) -m venv --without-pip .venv-light
	$(INSTALL) -p .venv-light -c constraints.txt scikit-learn torchdata \
		-e './light[jax,torch,orbax,report,tensorboard,sweep,test]'
	touch $@

# The stock TensorFlow 2.6 stands in for the Poplar SDK's, which is built on it.
.venv-poplar/.installed: .venv/.uv setup.cfg constraints.txt
	$(PYTHON38) -m venv .venv-poplar
	$(INSTALL) -p .venv-poplar -c constraints.txt tensorflow-cpu keras -e '.[test]'
	touch $@
