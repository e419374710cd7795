import json
import math
from pathlib import Path

import pytest
import yaml

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.search.parameters import Parameter
from fitrig.training.search.plan import grid_point, load_plan
from fitrig.training.search.sweep_file import Hyperband

ONE_SIGMA = 0.841344746


def plan_of(text):
    Path("s.yml").write_text(text)
    return load_plan("s.yml")


@pytest.mark.parametrize(
    ("keys", "quantile", "expected"),
    [
        ({"value": [1, 2]}, 0.3, [1, 2]),
        ({"values": ["a", "b", "c"]}, 1.0, "c"),
        ({"values": [1, 2], "probabilities": [0.9, 0.1]}, 0.85, 1),
        ({"min": 1, "max": 4}, 1.0, 4),
        ({"min": 1, "max": 4}, 0.26, 2),
        ({"min": 1, "max": 5.0}, 0.125, 1.5),
        ({"distribution": "q_uniform", "min": 0, "max": 100, "q": 8}, 0.5, 48),
        ({"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.1}, 0.31, 0.3),
        ({"distribution": "log_uniform", "min": -2, "max": 0}, 0.5, math.exp(-1)),
        ({"distribution": "log_uniform_values", "min": "1e-4", "max": 1}, 0.25, 1e-3),
        ({"distribution": "q_log_uniform_values", "min": 8, "max": 512, "q": 8}, 0.5, 64),
        ({"distribution": "inv_log_uniform", "min": 1, "max": 3}, 0.5, math.exp(-2)),
        ({"distribution": "inv_log_uniform_values", "min": 0.01, "max": 1}, 0.5, 0.1),
        ({"distribution": "normal", "mu": 3, "sigma": 2}, ONE_SIGMA, 5.0),
        ({"distribution": "q_log_normal", "mu": 1, "sigma": 1}, ONE_SIGMA, 7),
        ({"distribution": "beta", "a": 2, "b": 1}, 0.25, 0.5),
    ],
)
def test_distributions(keys, quantile, expected):
    value = Parameter.model_validate(keys).at(quantile)
    assert value == (pytest.approx(expected, 1e-5) if type(expected) is float else expected)
    assert type(value) is type(expected)


@pytest.mark.parametrize(
    ("keys", "brackets"),
    [
        ({"min_iter": 3}, [3, 9, 27]),
        ({"min_iter": 1, "eta": 4}, [1, 4, 16]),
        ({"max_iter": 27, "s": 2}, [3, 9]),
    ],
)
def test_brackets(keys, brackets):
    assert list(filter(Hyperband(type="hyperband", **keys).is_bracket, range(1, 30))) == brackets


def test_a_nested_grid_on_the_config_that_the_command_names(tiny_config):
    plan = plan_of("""
        method: grid
        command: ["${env}", python, -m, fitrig.training, train, tiny.yml, --epochs, 2, "${args}"]
        parameters:
          seed: {min: 1, max: 2}
          optimizer:
            parameters:
              learning-rate: {values: [1e-7, 1e-1]}
              params: {parameters: {amsgrad: {value: true}, clipnorm: {value: null}}}
          model.hidden: {value: [4, 2]}
    """)
    configs = [plan.config(grid_point(plan.file, n)) for n in range(plan.trial_count(None))]
    points = [(config.seed, config.optimizer.learning_rate) for config in configs]
    assert points == [(1, 1e-7), (1, 0.1), (2, 1e-7), (2, 0.1)]
    assert configs[0].optimizer.params == {"amsgrad": True, "clipnorm": None}
    assert (configs[0].epochs, configs[0].model.hidden, configs[0].data.name) == (2, [4, 2], "npz")
    assert (plan.objective, plan.trial_count(3)) == (("val_accuracy", "maximize"), 3)


def test_the_name_changes_with_the_search_and_not_with_its_length():
    text = "method: random\nparameters: {seed: {min: 0, max: 9}}\n"
    name = plan_of(text).name
    assert plan_of(text + "run_cap: 5 # More.\n").name == name
    assert plan_of(text.replace("9", "8")).name != name
    assert plan_of(text + "command: [fitrig, train, --epochs=2]").name != name


def test_a_sweep_keeps_the_name_that_the_first_release_gave_it():
    assert load_plan("digits").name == "digits-318f69"


def test_the_commands_macros_are_filled_in(tiny_config, monkeypatch):
    monkeypatch.setenv("LENGTH", "7")
    config = plan_of("""
        method: grid
        program: tiny.yml
        command: [fitrig, train, "${program}", --epochs, "${envvar:LENGTH}", "${args_no_equals}"]
        parameters: {seed: {value: 1}}
    """).config({})
    assert (config.data.name, config.epochs) == ("npz", 7)


CLEAN = """
method: random
run_cap: 1000
early_terminate: {type: hyperband, min_iter: 3}
parameters:
  batch_size: {min: 8, max: 1000}
  optimizer.learning_rate: {distribution: log_uniform_values, min: 0.0001, max: 0.1}
  callbacks.log_every: {values: [0.25ep]}
  optimizer.params.amsgrad: {value: false}
"""
UNTIDY = """
x-bounds: &bounds {min: 1e-4, max: "0.1"}  # é
method: random
run-cap: 1_000
early-terminate: {type: hyperband, min-iter: "3"}
parameters:
  batch-size: {min: "8", max: 1_000}
  optimizer:
    parameters:
      learning-rate: {<<: *bounds, distribution: log_uniform_values}
  callbacks.log-every: {values: [1/4ep]}
  optimizer.params.amsgrad: {value: no}
"""


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (UNTIDY, "utf-8-sig"),
        (UNTIDY.replace("\n", "\r\n"), "utf-16"),
        (json.dumps(yaml.safe_load(CLEAN), indent="\t"), "utf-8"),
    ],
    ids=["untidy", "windows", "json"],
)
def test_files_as_people_write_them(text, encoding):
    def meaning(plan):
        points = ({k: p.at(at) for k, p in plan.file.parameters.items()} for at in (0, 0.3, 1))
        return plan.trial_count(None), plan.file.early_terminate, [*map(plan.config, points)]

    Path("mine.yml").write_bytes(text.encode(encoding))
    assert meaning(load_plan("mine.yml")) == meaning(plan_of(CLEAN))


def test_the_packaged_sweep_gives_usable_configs():
    plan = load_plan("digits")
    for quantile in (0, 0.5, 1):
        config = plan.config({key: p.at(quantile) for key, p in plan.file.parameters.items()})
        assert config.validation.stop_at_target


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("  epoch: {value: 3}", "line 3: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("  epochs: 3", "line 3: 'parameters.epochs' must be a section such as {value: 3}"),
        ("  epochs: {valeus: [3]}", "Did you mean 'values'?"),
        ("  epochs: {values: []}", "needs values"),
        ("  epochs: {min: 3}", "needs max"),
        ("  epochs: {min: 3, max: 1}", "above max"),
        ("  epochs: {min: 1.0, max: 3}", "line 1: 'method' is grid, which needs values for epochs"),
        ("  a:\n    parameters:\n      b: {distribution: nromal}", "line 5: 'parameters.a.b.dis"),
        ("  seed: {distribution: log_uniform_values, min: 0, max: 1}", "must be above 0"),
        ("  seed: {values: [1, 2], probabilities: [0.5, 0.1]}", "must add up to 1"),
        ("  label_smoothing: {values: [0,1, 0,2]}", "line 3: 0,1 has a decimal comma"),
        ("  batch_size: {value: 1}\n  batch-size: {value: 2}", "line 4: duplicate key"),
        ("\tseed: {value: 1}", "line 3: YAML does not allow a tab"),
        ("  run_dir: {value: a}", "cannot be swept"),
        ("  seed: {value: 1}\nmetric: {name: val_acc}", "line 4: 'metric.name' is 'val_acc'"),
        ("  seed: {value: 1}\nearly_terminate: {type: hyperband}", "needs min_iter"),
        ("  seed: {value: 1}\ncommand: [fitrig, train, absent.yml]", "neither a config file"),
        ("  validation.target: {value: null}\nmetric: {name: epoch_to_target}", "needs a valid"),
    ],
)
def test_mistakes(lines, message):
    with pytest.raises(BadInputError) as error:
        plan_of(f"method: grid\nparameters:\n{lines}\n")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((16, 128, 32), [16, 48, 80, 112]),
        ((32, 128, 32), [32, 64, 96]),
        ((0.1, 0.5, 0.2), [0.1, 0.3]),
    ],
)
def test_the_grid_of_q_uniform_is_that_of_wandb(bounds, expected):
    keys = dict(zip(("min", "max", "q"), bounds, strict=True))
    choices = Parameter(distribution="q_uniform", **keys).choices
    assert (choices, type(choices[0])) == (expected, type(expected[0]))


def test_keys_for_wandb_launch_are_let_through():
    keys = "apiVersion: v1\nkind: Sweep\nimage_uri: x\nscheduler: {num_workers: 2}\njob: a/b/c:v1\n"
    Path("mine.yml").write_text(keys + "method: grid\nparameters: {epochs: {values: [1]}}\n")
    with pytest.raises(BadInputError, match="line 5: only W&B Launch can run a job"):
        load_plan("mine.yml")
    Path("mine.yml").write_text(Path("mine.yml").read_text() + "command: [fitrig, train]")
    assert load_plan("mine.yml").trial_count(None) == 1
