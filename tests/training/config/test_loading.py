import re
from pathlib import Path

import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.callbacks.storage.yaml_text import to_yaml
from fitrig.training.config.loading import load_config, recipes
from fitrig.training.fields.overrides import split_arguments


def load(text, *flags, encoding="utf-8"):
    Path("mine.yml").write_bytes(text.encode(encoding))
    return load_config("mine.yml", split_arguments(flags)[1])


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_is_accepted_again_once_resolved(name):
    config = load_config(name)
    assert load(to_yaml(config.resolved())) == config


def test_a_file_covers_what_it_extends_and_flags_cover_both():
    config = load(
        "extends: digits\nepochs: 4\noptimizer: {learning_rate: 1e-4}",
        "--epochs=2",
        "--batch-size",
        "7",
        "--callbacks.wandb",
        "--model.filters=4,8",
    )
    assert (config.epochs, config.batch_size, config.callbacks.wandb) == (2, 7, True)
    assert (config.optimizer.name, config.optimizer.learning_rate) == ("adamw", 1e-4)
    assert (config.model.filters, config.validation.target) == ([4, 8], 0.97)


def test_flags_as_the_wandb_agent_writes_them():
    config = load(
        "extends: digits",
        "--optimizer.learning_rate=1e-07",
        "--callbacks.wandb=False",
        "--optimizer.params={'amsgrad': True}",
        "--optimizer.params.beta_1=0.8",
        "--validation.target=None",
    )
    assert config.optimizer.learning_rate == 1e-7
    assert config.optimizer.params == {"amsgrad": True, "beta_1": 0.8}
    assert (config.callbacks.wandb, config.validation.target) == (False, None)


@pytest.mark.parametrize("name", ["007", "a: b # c", "2024-01-31", "1e3", "true"])
def test_text_in_a_flag_stays_text(name):
    assert load("seed: 0", f"--run_dir={name}").run_dir == name


def test_another_name_drops_the_keys_of_the_old_one():
    assert load("extends: digits\nmodel: {name: mlp}").model.hidden == [128]


def test_data_is_found_beside_the_file_that_names_it(tmp_path):
    Path("sub").mkdir()
    Path("sub/d.npz").touch()
    Path("sub/base.yml").write_text("data: {name: npz, path: d.npz}")
    assert load("extends: sub/base.yml").data.path == str(tmp_path / "sub/d.npz")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("batch_size: 1_000\ncallbacks: {wandb: yes, log_every: 1/4ep}", "utf-8"),
        ("batch-size: '1000'\r\ncallbacks:\r\n  wandb: True\r\n  log-every: .25ep", "utf-8-sig"),
        ('{"batch_size": 1e3, "callbacks": {"wandb": true, "log_every": "0.25ep"}}', "utf-16"),
        ("batch_size: 1000 # é\ncallbacks.wandb: on\ncallbacks.log_every: 0.25 ep", "cp1252"),
        ("x-a: &a {wandb: true}\nbatch_size: 1000\ncallbacks: {<<: *a, log_every: .25ep}", "ascii"),
    ],
)
def test_files_as_people_write_them(text, encoding):
    clean = load("batch_size: 1000\ncallbacks: {wandb: true, log_every: 0.25ep}")
    assert load(text, encoding=encoding) == clean


def test_switches_and_numbers_among_free_form_keys():
    config = load("""
        steps_per_execution: "1_000"
        epochs: "1e2"
        optimizer: {params: {amsgrad: no, beta_1: "0.8"}}
        model: {name: "a:b", params: {bias: no, language: "no", code: "007", sizes: [0,1,2]}}
        callbacks: {wandb_params: {group: no}}
    """)
    assert (config.steps_per_execution, config.epochs) == (1000, 100)
    assert config.optimizer.params == {"amsgrad": False, "beta_1": 0.8}
    expected = {"bias": False, "language": "no", "code": "007", "sizes": [0, 1, 2]}
    assert (config.model.params, config.callbacks.wandb_params.group) == (expected, "no")
    assert load(to_yaml(config.resolved())) == config
    assert load("model: {name: ResNet50, pretrained: Yes}").model.pretrained is True


def test_a_home_folder_and_accents_in_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("home/données").mkdir(parents=True)
    Path("home/données/é.yml").write_text("data: {name: npz, path: ~/données/ü.npz}")
    config = load("extends: ~/données/é.yml", encoding="cp1252")
    assert config.data.path == str(tmp_path / "home/données/ü.npz")


def test_a_long_chain_of_files_is_refused():
    for number in range(30):
        Path(f"{number}.yml").write_text(f"extends: {number + 1}.yml")
    with pytest.raises(BadInputError, match=r"20\.yml, line 1: 'extends' goes more than 20 files"):
        load_config("0.yml")


LAUGHS = "a: &a [1, 1]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\noptimizer:\n  learning_rat: 1",
            "mine.yml, line 3: unknown key 'optimizer.learning_rat'. Did you mean 'learning_rate'?",
        ),
        ("model: {name: mlp, filters: [1]}", "line 1: unknown key 'model.filters'. The keys here"),
        ("epochs: many", "line 1: 'epochs' must be a whole number, not 'many'."),
        ("epochs: true", "'epochs' must be a number, not true."),
        ("epochs: 0", "'epochs' must be greater than 0, not 0."),
        ("steps_per_execution: 0", "'steps_per_execution' must be 'auto' or a whole number"),
        ("\noptimizer:\n  learning_rate: 0,1", "line 3: 0,1 has a decimal comma. Write 0.1, or"),
        ("\nschedule:\n  power: 1,5", "line 3: 'schedule.power' must be a number, not '1,5'"),
        ("optimizer: {clip_norm: 1,5, name: sgd}", "line 1: 1,5 has a decimal comma"),
        ("schedule:\n  name: stepped\n  boundaries: 1,5ep", "line 3: 1,5ep has a decimal comma"),
        ("data: {normalize: {mean: [0,4, 0,5, 0,6]}}", "line 1: 0,4 has a decimal comma"),
        ("x-a: &a {seed: 1}\nepochs: 0\n<<: {epochs: 1}", "line 2: 'epochs' must be greater"),
        ("optimizer: adam", "'optimizer' must be a section of keys and values, not 'adam'."),
        ("model: mlp", "'model' must be a section such as"),
        ("model: {name: mpl}", "Did you mean 'mlp'?"),
        ("optimizer: {name: adamww}", "Did you mean 'adamw'?"),
        ("data: {name: npz}", "line 1: 'data.path' is missing."),
        ("callbacks: {log_every: often}", "'callbacks.log_every' must be a number of steps"),
        ("schedule: {warmup: 3s}", "'schedule.warmup' must be in steps or epochs"),
        ("epochs: 1\nepochs: 2", 'line 2: duplicate key "epochs".'),
        ("batch_size: 1\nbatch-size: 2", "line 2: duplicate key 'batch_size'."),
        ("data:\n\tname: digits", "line 2: YAML does not allow a tab here."),
        ("seed: 1\nepochs:\xa02\nbatch_size: 3", "line 2: YAML does not allow a no-break space"),
        ("extends: mine.yml", "line 1: 'extends' goes round in a cycle: mine.yml -> mine.yml."),
        ("extends: digit", "line 1: 'digit' is neither a config file nor a recipe"),
        ("", "mine.yml must hold keys and values"),
        ("- 1", "mine.yml must hold keys and values"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        pytest.param(LAUGHS, "a config may hold 10,000 values", id="aliases"),
        pytest.param("a: " + "[" * 50 + "]" * 50, "nested 20 deep", id="depth"),
        pytest.param("#" * 300_000, "larger than a config may be", id="size"),
    ],
)
def test_a_bad_file_gets_its_line_and_the_cause(text, message):
    with pytest.raises(BadInputError, match=re.escape(message)):
        load(text)


def test_a_bad_flag_is_blamed_on_the_command_line():
    with pytest.raises(BadInputError, match="command line: 'epochs' must be a whole number"):
        load("epochs: 1", "--epochs=1.5")


def test_a_key_of_too_many_parts_is_refused():
    key = "a." * 50_000 + "a"
    with pytest.raises(BadInputError, match=r"mine\.yml: the key a\.a\.a\.\.\. has 50,001 parts"):
        load(f"? {key}\n: 1")
    with pytest.raises(BadInputError, match="command line: the key"):
        load_config("digits", [(key, "1")])


def test_a_recipes_target_stays_with_its_data_and_its_metric():
    own = [("data.name", "images"), ("data.path", "pets")]

    def target(source, *flags):
        return load_config(source, flags).validation.target

    assert target("digits", *own) is None
    assert target("digits", ("validation.metric", "loss")) is None
    assert target("digits", *own, ("validation.target", "0.8")) == 0.8
    assert target("digits", ("data.name", "digits"), ("epochs", "1")) == 0.97
    assert target("mnist") == 0.99
    assert load("extends: fashion_mnist_long\ndata: {name: digits}").validation.target is None
    load("extends: digits\nvalidation: {target: 0.5}")
    assert target("mine.yml", *own) == 0.5
