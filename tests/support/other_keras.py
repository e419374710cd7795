"""fitrig on a Keras that has renamed one of its private names, or a local variable of `fit`.

To rename a private name in fitrig's source is, for fitrig, the same as to rename it in Keras's, and
needs no new process. As a script, this tries each name that it is given, and prints JSON.
"""

import contextlib
import functools
import gc
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import logging
import re
import sys
import textwrap
import traceback
from pathlib import Path
from unittest import mock

import keras

from fitrig.callbacks.compat.version import BACKEND
from tests.support import inputs
from tests.support.models import weights_of
from tests.support.processes import ROOT
from tests.support.resuming import after_executions, can_fuse


def locals_of_fit():
    code = inspect.unwrap(keras.Model.fit).__code__
    return [*code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]]


@contextlib.contextmanager
def fit_without(local):
    stock, space = inspect.unwrap(keras.Model.fit), {}
    source = textwrap.dedent(inspect.getsource(stock))
    # Not an attribute or a keyword argument of the same name.
    renamed = re.sub(rf"(?<![.\w\"']){local}\b(?!=[^= ])", f"{local}_renamed", source)
    exec(renamed, stock.__globals__, space)
    with mock.patch.object(keras.Model, "fit", space["fit"], create=True):
        yield importlib.import_module("fitrig.callbacks")


@contextlib.contextmanager
def library_without(name):
    package = f"fitrig_without_{name}"

    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, _):
            source = Path(self.path).read_text()
            return _compiled(re.sub(rf"\b{name}\b", f"{name}_renamed", source), self.path)

    class Finder:
        def find_spec(self, full_name, path=None, target=None):
            if full_name.partition(".")[0] != package:
                return None
            place = ROOT.joinpath("callbacks", *full_name.split(".")[1:])
            file = str(place / "__init__.py" if place.is_dir() else place.with_suffix(".py"))
            return importlib.util.spec_from_file_location(
                full_name, file, loader=Loader(full_name, file)
            )

    with mock.patch.object(sys, "meta_path", [Finder(), *sys.meta_path]):
        yield importlib.import_module(package)


@functools.lru_cache(maxsize=None)
def _compiled(source, path):
    return compile(source, path, "exec")


def train(library=None, *more):
    """Trains with much of what has private parts: fused steps, accumulation, averages, a bar."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    optimizer = keras.optimizers.SGD(0.1, use_ema=True, gradient_accumulation_steps=2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], steps_per_execution=1 + can_fuse())
    callbacks = [keras.callbacks.EarlyStopping(patience=9), *more]
    if library is not None:
        settings = {"run_dir": library.run_dir, "resume": True, "validate_every": 4}
        callbacks += library.CallbackFactory.from_hyperparams(settings)
    data = {**inputs.arrays(), "validation_data": inputs.Batches()}
    model.fit(**data, epochs=2, verbose=1, callbacks=callbacks)
    return weights_of(model)


def outcome_of(name, is_local, stock_weights):
    """Stops a run in its second epoch, and resumes it. Returns what happened."""
    warnings, handler = [[]], logging.Handler()
    handler.emit = lambda record: warnings[-1].append(record.getMessage())
    logging.getLogger("fitrig").handlers = [handler]
    try:
        with (fit_without if is_local else library_without)(name) as library:
            library.run_dir = f"run_{name}"
            with contextlib.suppress(SystemExit):
                train(library, after_executions(4 if can_fuse() else 8))
            warnings.append([])
            is_exact = train(library) == stock_weights
    except Exception:
        return {"error": traceback.format_exc()[-1500:]}
    finally:
        if BACKEND == "jax":  # Each compiled function holds memory maps, of which there are few.
            sys.modules["jax"].clear_caches()
            gc.collect()
    said = [[text for text in each if "SIGTERM received" not in text] for each in warnings]
    return {"is_exact": is_exact, "warnings": said}


if __name__ == "__main__":
    keras.config.disable_traceback_filtering()
    with contextlib.redirect_stdout(sys.stderr):
        stock = train()
        found = {name: outcome_of(name, name in locals_of_fit(), stock) for name in sys.argv[1:]}
    print(json.dumps(found))
