from pathlib import Path

import pytest

from fitrig.training import find_checkpoint
from tests.support.command_line import run_here
from tests.support.files import read_rows


@pytest.mark.slow
def test_a_run_resumes_with_recomputation_and_stages_turned_on():
    flags = [
        "--data={name: synthetic, samples: 40, classes: 2, shape: [8, 8, 3]}",
        "--data.normalize={mean: 0.5, place: model}",
        "--data.augment.cutmix=1",
        "--model={name: resnet8, width: 2, pad_input: true}",
        "--optimizer={name: lars, learning_rate: 0.1}",
        *("--epochs=2", "--batch_size=8", "--run_dir=a", "--resume"),
    ]
    assert run_here("train", *flags) == 0
    assert "stage2_block1" in Path("a/assets/model.txt").read_text("utf-8")
    plain = [row["loss"] for row in read_rows("a/steps.jsonl")]
    find_checkpoint("a", "last").unlink()
    stages = ["--model.pipeline_splits=logits", "--model.pipeline_devices=CPU:0,CPU:0"]
    assert run_here("train", *flags, "--model.recompute=stage*_block*", *stages) == 0
    assert [row["loss"] for row in read_rows("a/steps.jsonl")] == pytest.approx(plain, abs=1e-5)
    assert len(read_rows("a/validation.jsonl")) == 2
