"""int8 and pruning on Fashion-MNIST, beside the float model. Accuracy is on the 10,000 test images.

    python benchmarks/compression.py RUN

RUN is a finished run on Fashion-MNIST. Each model is its best, trained on for the same two epochs
at a lower rate.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from harness import interleaved, print_table, ratio, scratch_folder

from fitrig.training import Experiment
from fitrig.training.api.loading import load
from fitrig.training.config.loading import load_config
from fitrig.training.serving.formats import library
from fitrig.training.serving.formats.openvino_ir import compile_model
from fitrig.training.serving.predictor import evaluate

ROUNDS = int(os.environ.get("ROUNDS", "21"))
SEEDS = range(int(os.environ.get("SEEDS", "1")))
FLOAT = "float32"
INT8 = {"algorithm": "quantization"}
PRUNED = {
    "algorithm": "magnitude_sparsity",
    "params": {
        "sparsity_target": 0.8,
        "sparsity_target_epoch": 1,
        "update_per_optimizer_step": True,
        "steps_between_updates": 50,
    },
}


def exports(start: Path, seed: int) -> dict:
    def more(name: str, **keys: object) -> Experiment:
        keys.update(run_dir=f"{name}_{seed}", seed=seed, initial_checkpoint=start, epochs=2)
        keys.update(optimizer={"learning_rate": 5e-4}, schedule={"warmup": "0.25ep"})
        experiment = Experiment(start / "config.yml", **keys)
        with contextlib.redirect_stdout(io.StringIO()):
            experiment.train()
        return experiment

    floats, rounded = more("float"), more("int8", compression=INT8)
    cases = {
        FLOAT: floats.export,
        "int8, after training": partial(floats.export, int8=True),
        "int8, in training": rounded.export,
        "80% sparse": more("sparse", compression=PRUNED).export,
    }
    return {
        (runtime, name): export(runtime, checkpoint="last")
        for runtime in ("openvino", "onnx")
        for name, export in cases.items()
    }


def kernels(folder: Path) -> str:
    """Return what the runtime makes of each convolution and dense layer."""
    if (folder / "model.onnx").exists():
        runtime = library("onnxruntime")
        options = runtime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
        runtime.InferenceSession(folder / "model.onnx", options)
        names = [node.op_type for node in library("onnx").load("optimized.onnx").graph.node]
        return " ".join(name for name in names if re.search("Conv|Gemm|MatMul", name))
    nodes = compile_model(folder / "model.xml").get_runtime_model().get_ordered_ops()
    kinds = [
        [n.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision")] for n in nodes
    ]
    return " ".join(bits for kind, bits in kinds if kind in ("Convolution", "FullyConnected"))


def seconds(runner, batch) -> float:
    time.sleep(0.1)  # The threads of the runtime before spin for a while.
    started, calls = time.perf_counter(), 2048 // len(batch) + 8
    for _ in range(calls):
        runner(batch)
    return (time.perf_counter() - started) / calls


if __name__ == "__main__":
    run = Path(sys.argv[1]).absolute()
    with scratch_folder():
        test = load_config("fashion_mnist").load_data().test
        by_seed = [exports(run, seed) for seed in SEEDS]
        runners = {name: load(each).runner for name, each in by_seed[0].items()}
        times = [
            interleaved({n: partial(seconds, r, test.x[:size]) for n, r in runners.items()}, ROUNDS)
            for size in (1, 64)
        ]
        rows = []
        for case, each in by_seed[0].items():
            peer = (case[0], FLOAT)
            scores = [evaluate(load(seed[case]).runner, test)["accuracy"] for seed in by_seed]
            size = each.exported["bytes"] / by_seed[0][peer].exported["bytes"]
            speeds = [ratio(at_size[peer], at_size[case]) for at_size in times]
            milliseconds = ", ".join(f"{1e3 * statistics.median(t[case]):.2f}" for t in times)
            accuracies = ", ".join(f"{score:.2%}" for score in scores)
            rows.append(
                [*case, accuracies, f"{size:.3f}", *speeds, milliseconds, kernels(each.path)]
            )
        headings = ["Runtime", "Model", "Accuracy", "Size", "Speed, batch 1", "Batch 64"]
        print_table([*headings, "ms a batch", "Kernels"], rows)
