"""The config's `compression` section."""

from pathlib import Path

import keras
import numpy as np
import pytest

from fitrig.callbacks.compat.layers import all_layers
from fitrig.training import Experiment, export, find_checkpoint
from tests.support.command_line import run_here
from tests.support.datasets import write_images
from tests.support.files import list_checkpoints, read_json, read_rows, saved_weights
from tests.support.runtimes import int8_kernels


@pytest.mark.slow
def test_a_resnet_is_compressed_resumed_validated_and_exported():
    pytest.importorskip("nncf")
    write_images("pets", 25)
    Path("c.yml").write_text("""
        epochs: 3
        batch_size: 8
        data: {name: images, path: pets, shuffle_split: [0.8, 0.1]}
        model: {name: resnet8, width: 4}
        optimizer: {learning_rate: 0.02}
        callbacks: {checkpoint_every: 3, log_every: 1}
        validation: {target: 0.5}
        compression:
          - algorithm: quantization
            ignored_scopes: [logits]
          - algorithm: magnitude_sparsity
            params:
              {sparsity_target: 0.6, sparsity_target_epoch: 2, power: 1,
               update_per_optimizer_step: yes, steps_between_updates: 2}
    """)
    assert run_here("train", "c.yml", "--run_dir=a", "--steps_per_execution=5") == 0
    logged = [row["sparsity"] for row in read_rows("a/metrics.jsonl") if "sparsity" in row]
    levels = [0, 0, 0.12, 0.12, 0.24, 0.3, 0.3, 0.42, 0.42, 0.54, 0.6, 0.6, 0.6, 0.6, 0.6]
    assert logged == pytest.approx(levels, abs=1e-3)
    summary = read_json("a/summary.json")
    assert summary["best"]["step"] >= summary["steps_to_target"] == 12

    expected = saved_weights(find_checkpoint("a", "last"))
    for path in list_checkpoints(Path("a/checkpoints"))[1:]:
        path.unlink()
    assert run_here("train", "a", "--resume", "--steps_per_execution=1") == 0
    np.testing.assert_equal(saved_weights(find_checkpoint("a", "last")), expected)

    again = Experiment("c.yml", initial_checkpoint="a").evaluate()
    assert again == pytest.approx(summary["best"]["metrics"], rel=1e-3)
    small = export("a", "openvino")
    assert (small.path.name, int8_kernels(small.path)) == ("openvino_int8", 9)
    plain = keras.saving.load_model(export("a").path / "model.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in all_layers(plain))
    kernels = np.concatenate([np.ravel(each) for each in plain.weights if each.name == "kernel"])
    assert 0.6 <= np.mean(kernels == 0).round(3) < 0.62


def test_a_float_run_is_the_start_and_an_unreachable_target_is_refused(tiny_config, capsys):
    assert run_here("train", tiny_config, "--run_dir=a") == 0
    best = read_json("a/summary.json")["best"]["metrics"]["loss"]
    rounded = Experiment(
        tiny_config, initial_checkpoint="a", compression={"algorithm": "quantization"}
    )
    assert best != rounded.evaluate()["loss"] == pytest.approx(best, rel=0.03)
    section = "{algorithm: magnitude_sparsity, params: {sparsity_target_epoch: 3}}"
    assert run_here("train", tiny_config, f"--compression={section}") == 2
    assert "after 15 steps, and the run has 15" in capsys.readouterr().err
