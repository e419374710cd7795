"""int8 and pruning on Fashion-MNIST, beside the float model. Accuracy is on the 10,000 test images.

Each model is the `fashion_mnist` recipe's, trained on for the same two epochs at a lower rate.
"""

from __future__ import annotations

import contextlib
import io
import os
import statistics
import time
from functools import partial

from harness import interleaved, print_table, ratio, scratch_folder

from fitrig.training import Experiment
from fitrig.training.config.loading import load_config
from fitrig.training.serving.formats.openvino_ir import compile_model
from fitrig.training.serving.loading import load
from fitrig.training.serving.predictor import evaluate

ROUNDS = int(os.environ.get("ROUNDS", "21"))
SEEDS = range(int(os.environ.get("SEEDS", "1")))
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


def exports(seed: int) -> dict:
    def trained(name: str, **keys: object) -> Experiment:
        experiment = Experiment("fashion_mnist", run_dir=f"{name}_{seed}", seed=seed, **keys)
        with contextlib.redirect_stdout(io.StringIO()):
            experiment.train()
        return experiment

    start = trained("start").run_dir
    more = partial(trained, initial_checkpoint=start, epochs=2, optimizer={"learning_rate": 5e-4})
    floats, options = more("float"), {"format": "openvino", "checkpoint": "last"}
    return {
        "float32": floats.export(**options),
        "int8, after training": floats.export(int8=True, **options),
        "int8, in training": more("int8", compression=INT8).export(**options),
        "80% sparse": more("sparse", compression=PRUNED).export(**options),
    }


def kernels(folder) -> str:
    nodes = compile_model(folder / "model.xml").get_runtime_model().get_ordered_ops()
    kinds = [
        [n.rt_info[key].astype(str) for key in ("layerType", "runtimePrecision")] for n in nodes
    ]
    return " ".join(bits for kind, bits in kinds if kind in ("Convolution", "FullyConnected"))


def seconds(runner, batch) -> float:
    started, calls = time.perf_counter(), 2048 // len(batch) + 8
    for _ in range(calls):
        runner(batch)
    return (time.perf_counter() - started) / calls


if __name__ == "__main__":
    with scratch_folder():
        test = load_config("fashion_mnist").load_data().test
        by_seed = [exports(seed) for seed in SEEDS]
        runners = {name: load(each).runner for name, each in by_seed[0].items()}
        times = [
            interleaved({n: partial(seconds, r, test.x[:size]) for n, r in runners.items()}, ROUNDS)
            for size in (1, 64)
        ]
        rows = [
            [
                name,
                ", ".join(
                    f"{evaluate(load(s[name]).runner, test)['accuracy']:.2%}" for s in by_seed
                ),
                f"{each.exported['bytes'] / by_seed[0]['float32'].exported['bytes']:.3f}",
                *(ratio(at_size["float32"], at_size[name]) for at_size in times),
                kernels(each.path),
            ]
            for name, each in by_seed[0].items()
        ]
        print_table(["Model", "Accuracy", "Size", "Speed, batch 1", "Batch 64", "Kernels"], rows)
        print(
            "float32, ms a batch:", [f"{1e3 * statistics.median(t['float32']):.3f}" for t in times]
        )
