"""Running a script that knows nothing of fitrig, with the README's line added to each `fit`."""

import ast
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import types
from pathlib import Path

import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import keras

# Each run is a new process. It is forked from one that has only imported the libraries.
_PROCESSES = multiprocessing.get_context("forkserver")


def run_script(script, folder, line=False, stop=None):
    """Returns the exit code, what the script has printed, and any outcome.

    With `stop`, a signal and a number, the process sends itself that signal after so many steps.
    """
    late = ["torch._dynamo"] * (keras.backend.backend() == "torch")
    _PROCESSES.set_forkserver_preload(["fitrig.callbacks.factory", "pytest", *late])
    folder = Path(folder).absolute()
    folder.mkdir(exist_ok=True)
    process = _PROCESSES.Process(target=_run, args=(script, folder, line, stop))
    process.start()
    process.join(300)
    process.kill()
    outcome = folder / "outcome"
    found = pickle.loads(outcome.read_bytes()) if outcome.exists() else None
    return process.exitcode, (folder / "printed").read_text(), found


class _WithTheLine(ast.NodeTransformer):
    """Rewrites `m.fit(..., callbacks=c)` as `_keep(m.fit(..., callbacks=_added(m, c)))`."""

    def visit_Call(self, call):
        if getattr(call.func, "attr", None) != "fit":
            return self.generic_visit(call)
        own = next((ast.unparse(e.value) for e in call.keywords if e.arg == "callbacks"), "[]")
        added = ast.parse(f"_added({ast.unparse(call.func.value)}, {own})", mode="eval").body
        others = [each for each in call.keywords if each.arg != "callbacks"]
        call.keywords = [*others, ast.keyword("callbacks", added)]
        return ast.Call(ast.Name("_keep", ast.Load()), [call], [])


def _run(script, folder, line, stop):
    os.chdir(folder)
    with Path("printed").open("w") as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
    models, histories, steps = [], [], []

    def count(batch, logs):
        steps.append(batch)
        if len(steps) == stop[1]:
            for thread in threading.enumerate():  # A tiny epoch may be shorter than its save.
                if "checkpoint" in thread.name:
                    thread.join()
            signal.raise_signal(stop[0])

    def added(model, own):
        models.extend([] if any(model is each for each in models) else [model])
        # A script that trains several models gives each a folder.
        settings = {"run_dir": "runs/{id}" if len(models) > 1 else "runs/first", "resume": True}
        stopper = [keras.callbacks.LambdaCallback(on_train_batch_end=count)] if stop else []
        return [*own, *(CallbackFactory.from_hyperparams(settings) if line else ()), *stopper]

    def keep(history):
        histories.append({k: list(map(_as_array, column)) for k, column in history.history.items()})

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(_added=added, _keep=keep)
    tree = ast.fix_missing_locations(_WithTheLine().visit(ast.parse(script.read_text())))
    exec(compile(tree, str(script), "exec"), vars(main))
    held = [each for each in vars(main).values() if isinstance(each, keras.Model)]
    weights = [_as_array(weight).tobytes() for model in held for weight in model.weights]
    Path("outcome").write_bytes(pickle.dumps({"weights": weights, "histories": histories}))


def _as_array(value):
    is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    return np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value, float)
