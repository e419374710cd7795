import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fitrig.training import find_checkpoint
from tests.support.command_line import run_here
from tests.support.datasets import write_npz
from tests.support.files import list_checkpoints, read_json, read_rows, snapshot, step_in_name
from tests.support.processes import FITRIG, ROOT, environment, fitrig, run


def results(run_dir):
    rows = read_rows(f"{run_dir}/validation.jsonl")
    return Path(run_dir, "steps.jsonl").read_text(), [(r["step"], r["metrics"]) for r in rows]


@pytest.mark.slow
def test_a_quick_part_of_the_crash_script():
    counts = ["--writers=4", "--runs=2", "--fits=3", "--backends=tensorflow"]
    result = run([sys.executable, ROOT / "benchmarks/crashes.py", *counts])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_resuming_inside_an_epoch_with_everything_on(tiny_config, precision):
    images = np.random.RandomState(0).randint(0, 256, (137, 4, 4), "uint8")
    write_npz("tiny.npz", x_train=images[:100], x_test=images[100:])
    flags = [
        f"--precision={precision}",
        "--data.augment={flip: true, crop: 1}",
        "--schedule.warmup=1ep",
        "--optimizer.gradient_accumulation_steps=2",
        "--callbacks.checkpoint_every=7",
    ]
    assert run_here("train", tiny_config, "--run_dir=a", *flags) == 0
    expected = results("a")
    for path in list_checkpoints(Path("a/checkpoints"))[1:]:
        path.unlink()
    assert run_here("train", "--run_dir=a", "--resume", "--steps_per_execution=3") == 0
    assert results("a") == expected


@pytest.mark.slow
def test_sigterm_saves_and_a_second_trainer_is_refused(tiny_config):
    command = ["train", tiny_config, "--run_dir=a", "--epochs=100000", "--resume"]
    command += ["--callbacks.checkpoint_every=0", "--callbacks.log_every=0"]
    trainer = subprocess.Popen([*FITRIG, *command], env=environment())
    try:
        while not Path("a/steps.jsonl").exists():
            assert trainer.poll() is None
            time.sleep(0.05)
        second = fitrig(*command)
        assert (second.returncode, "in use" in second.stderr) == (2, True)
        trainer.terminate()
        assert trainer.wait(120) == 128 + signal.SIGTERM
    finally:
        trainer.kill()
    summary = read_json("a/summary.json")
    (checkpoint,) = list_checkpoints(Path("a/checkpoints"))
    assert summary["status"] == "interrupted"
    assert summary["steps"] == step_in_name(checkpoint) == len(read_rows("a/steps.jsonl"))


@pytest.mark.slow
def test_resume_starts_afresh_then_trains_nothing_then_trains_more(tiny_config):
    assert run_here("train", tiny_config, "--resume") == 0
    (folder,) = Path("runs").iterdir()
    before = results(folder), snapshot(folder / "checkpoints")
    assert run_here("train", tiny_config, "--resume") == 0
    assert (results(folder), snapshot(folder / "checkpoints")) == before
    (folder / "summary.json").unlink()
    assert run_here("train", tiny_config, "--resume") == 0
    assert run_here("train", str(folder), "--resume", "--epochs=4") == 0
    assert [row["step"] for row in read_rows(folder / "steps.jsonl")] == list(range(1, 21))
    assert list(Path("runs").iterdir()) == [folder]


@pytest.mark.slow
def test_a_run_that_has_lost_its_side_files_goes_on(tiny_config, warnings_logged):
    flags = ["--resume", "--callbacks.keep_last=1"]
    assert run_here("train", tiny_config, "--run_dir=a", *flags) == 0
    shutil.copytree("a", "whole")
    assert run_here("train", "whole", "--epochs=4", *flags) == 0
    os.remove("a/summary.json")
    assert find_checkpoint("a", "last").name.startswith("step_00000015")
    *others, last = Path("a/validation.jsonl").read_text().splitlines(keepends=True)
    Path("a/validation.jsonl").write_text("".join([*others, last[5:]]))
    assert run_here("train", "a", "--epochs=4", *flags) == 0
    assert (results("a"), sorted(os.listdir("a/checkpoints"))) == (
        results("whole"),
        sorted(os.listdir("whole/checkpoints")),
    )
    for lost in (
        "summary.json is missing",
        "validation.jsonl is garbled",
        "data cannot be checked",
    ):
        assert any(lost in each for each in warnings_logged())
    os.remove("a/config.yml")
    assert run_here("train", tiny_config, "--run_dir=a", "--epochs=4", *flags) == 0
    assert "config.yml is missing" in warnings_logged()[-1]


def test_a_change_that_would_alter_the_result_is_refused(tiny_config, capsys):
    command = ["train", tiny_config, "--run_dir=a", "--resume"]
    assert run_here(*command) == 0
    before = snapshot("a")
    assert run_here(*command, "--optimizer.learning_rate=0.5", "--epochs=2") == 2
    expected = "learning_rate was 0.05 and is now 0.5\n  epochs was 3 and is now 2\n"
    assert expected in capsys.readouterr().err
    write_npz("tiny.npz", train=102)
    assert run_here(*command) == 2
    assert "allow_changes to ['data']" in capsys.readouterr().err
    assert snapshot("a") == before


def test_an_allowed_change_takes_effect_and_id_gives_another_config_another_folder(tiny_config):
    command = ["train", tiny_config, "--resume", "--schedule.name=constant"]
    lower = "--optimizer.learning_rate=0.01"
    for flags in ([], [lower], []):
        assert run_here(*command, "--run_dir=runs/{id}", "--epochs=1", *flags) == 0
    rates = {read_rows(e)[-1]["lr"]: e for e in Path("runs").glob("*/steps.jsonl")}
    assert sorted(rates) == pytest.approx([0.01, 0.05])
    steps = rates[max(rates)]
    trained = len(read_rows(steps))
    allowed = "--callbacks.allow_changes=[optimizer.learning_rate]"
    assert run_here(*command, f"--run_dir={steps.parent}", "--epochs=2", lower, allowed) == 0
    expected = [0.05] * trained + [0.01] * trained
    assert [row["lr"] for row in read_rows(steps)] == pytest.approx(expected)
    (change,) = read_json(steps.parent / "summary.json")["changes"]
    assert change == {"step": trained, "name": "optimizer.learning_rate", "from": 0.05, "to": 0.01}


@pytest.mark.slow
def test_the_thread_count_is_kept_on_a_smaller_machine(tiny_config):
    command = ["train", tiny_config, "--run_dir=a", "--resume"]
    assert run_here(*command, "--epochs=1") == 0
    summary = Path("a/summary.json")
    threads = read_json(summary)["hardware"]["threads"]
    result = run(["taskset", "--cpu-list", "0", *FITRIG, *command])
    assert (result.returncode, "last bits" in result.stderr) == (0, False)
    assert read_json(summary)["hardware"]["threads"] == threads


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "1", reason="oneDNN is off")
def test_other_cpu_kernels_are_named(tiny_config):
    command = ["train", tiny_config, "--run_dir=a", "--resume"]
    assert run_here(*command, "--epochs=1") == 0
    result = run([*FITRIG, *command], TF_ENABLE_ONEDNN_OPTS="0")
    assert result.returncode == 0
    assert "cpu_kernels was 'oneDNN' and is now 'default'" in result.stdout + result.stderr


def test_divergence_exits_with_3(tiny_config, capsys):
    flags = ["--optimizer={name: sgd, learning_rate: 1e30}", "--callbacks.checkpoint_every=1"]
    assert run_here("train", tiny_config, "--run_dir=a", *flags) == 3
    step = next(row["step"] for row in read_rows("a/steps.jsonl") if isinstance(row["loss"], str))
    assert f"diverged at step {step}" in capsys.readouterr().err
    assert step_in_name(list_checkpoints(Path("a/checkpoints"))[-1]) == step - 1
    assert read_json("a/summary.json")["status"] == "diverged"


@pytest.mark.slow
def test_with_retention_every_checkpoint_is_validated_before_it_goes(tiny_config):
    flags = ["--callbacks.checkpoint_every=2", "--validation.metric=loss", "--validation.mode=max"]
    assert run_here("train", tiny_config, "--run_dir=all", *flags) == 0
    assert run_here("train", tiny_config, "--run_dir=few", "--callbacks.keep_last=2", *flags) == 0
    assert results("few") == results("all")
    summary = read_json("few/summary.json")
    kept = [step_in_name(path) for path in list_checkpoints(Path("few/checkpoints"))]
    assert kept == [summary["best"]["step"], 14, 15]
    assert summary["test"] == read_json("all/summary.json")["test"]
