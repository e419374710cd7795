"""What is hidden, what stays visible, and what is too large to record."""

import collections
import dataclasses
import types
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import yaml

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import IS_KERAS_2
from fitrig.callbacks.core.secrets import recordable
from tests.support.models import constant_model, fit
from tests.support.resuming import as_a_new_process
from tests.support.wandb_files import finished_run

S = "hunter2x"


@dataclasses.dataclass
class Hub:
    repo: str
    api_key: str


class Client:
    def __repr__(self):
        return f"Client(host='db', password='{S}', port=5)"


SECRETS = [
    *({name: S} for name in ("hf_token", "openai_key", "db_pass", "db_pwd", "hf_token_write")),
    *({name: S} for name in ("apiKey", "WANDB_API_KEY", "client-secret", "dbpassword", "token")),
    *({name: S} for name in ("mistral_key", "hub.token", "key", "my_token", "slack_webhook")),
    *({name: "hunter"} for name in ("openai_key", "hftoken", "PGPASS", "github_pat", "db_pass")),
    {"tokens": {"hf": S}},
    {"env": [{"name": "HF_TOKEN", "value": S}]},
    {"argv": ["curl", "-u", f"me:{S}"]},
    {"path": Path(f"https://me:{S}@host/a")},
    {"db_pass": 918273},
    {"api_keys": [S]},
    {"api_keys": {"first": S}},
    {"auth": ("me", S)},
    {"aws": {"aws_secret_access_key": S}},
    {"storage_options": {"account": S}},
    {"hosts": [{"token": S}]},
    {"headers": [("Authorization", f"Basic {S}")]},
    {"data": types.SimpleNamespace(password=S)},
    {"args": Namespace(hub=Hub("me/model", S))},
    {"login": collections.namedtuple("Login", "user password")("me", S)},
    {"client": Client()},
    {"argv": ["train.py", "--hf_token", S]},
    {"argv": ("train.py", "-password", S, "--lr", "1")},
    {"overrides": [f"+hub.api_key={S}"]},
    {"overrides": {f"hub.api_key={S}"}},
    *(
        {"text": text}
        for text in (
            f"python train.py --hf_token={S} --lr 1",
            f"python train.py --lr 1 --hf-token {S}",
            f"train --token \\\n  {S}",
            f"train -password {S}",
            f"wandb login {S * 5}",
            f"postgresql://me@corp.invalid:{S}@db/train",
            f"redis://{S}@host",
            f"HF_TOKEN={S} python train.py",
            f"train --password 'two {S}'",
            f"train --model.params={{'token': '{S}'}}",
            f"train --api_keys=[a, {S}]",
            f'{{"user": "me", "password": "{S}"}}',
            f"host=db user=me password={S}",
            f"AccountName=me;AccountKey={S}==;EndpointSuffix=x",
            f"postgresql://me:{S}@db/train",
            f"postgresql://me:a/b@{S}@db/train",
            f"jdbc:mysql://db/train?user=me&password={S}",
            f"https://{S}@git.invalid/me/data.git",
            f"https://{S}:x-oauth-basic@git.invalid/me/data.git",
            f"s3://{S}:a/{S}@bucket/run",
            f"https://a.invalid/x?sv=1&sig={S}",
            f"https://hooks.slack.com/services/T0/B0/{S}",
            f"curl -H 'Authorization: Bearer {S}' a.invalid",
            f"curl -u me:{S} a.invalid",
            f"-----BEGIN RSA PRIVATE KEY-----\n{S}\n-----END RSA PRIVATE KEY-----",
            f"hf_{S * 4}",
        )
    ),
    {"api_key": S, "notes": f"logged in with {S} today"},
]
VISIBLE = {
    "pad_token": "[PAD]",
    "eos_token": "</s>",
    "placeholder_token": "<cat>",
    "max_tokens": 5,
    "total_tokens": "10B",
    "special_tokens": ["<A1>"],
    "token_dropout": 0.1,
    "sort_key": "createdAt",
    "prompt_key": "question",
    "image_key": "image/encoded",
    "key_dim": 64,
    "num_key_value_heads": 8,
    "keys": ["image", "label"],
    "rng_key": [0, 42],
    "tokenizer": "bert-base-uncased",
    "token_pooling": "mean",
    "pad_token_id": 0,
    "use_auth_token": True,
    "hf_token": None,
    "token_file": "~/.token",
    "author": "me",
    "forward_pass": "fused",
    "num_pass": 2,
    "keyword": "Cat9",
    "monkey": "X1",
    "token_mixer": "MLP",
    "dataset_key": "CIFAR10",
    "render_pass": "depth",
    "lang_token": "en_XX",
    "key_scale": 128**-0.5,
    "secret_loss_weight": 1e-5,
    "classes": ["pass", "fail"],
    "ignore_keys": ["model.head.0.weight"],
    "obs_keys": ["robot0_eef_pos"],
    "tokens": {"train": 10**9, "unit": "BPE"},
    "command": "python train.py --max_tokens=4096 --sort_key len --pad_token '[PAD]' --lr 1e-3",
    "argv": ["--use_auth_token", "--lr", "1"],
    "urls": ["git@host:me/a.git", "ssh://git@host/a", "https://host:8080/@me", "abfs://data@me/a"],
}


@pytest.mark.parametrize("config", SECRETS, ids=lambda config: repr(config)[:60])
def test_a_secret_is_hidden_and_stays_so(config):
    shown = recordable(config)
    assert "(hidden)" in repr(shown)
    assert "hunter" not in repr(shown)
    assert recordable(shown) == shown


def test_what_surrounds_a_secret_stays():
    config = {"hub": Hub("me/model", S), "command": f"train --token {S} --lr 1", "db": Client()}
    assert recordable(config) == {
        "hub": {"repo": "me/model", "api_key": "(hidden)"},
        "command": "train --token (hidden) --lr 1",
        "db": "Client(host='db', password=(hidden), port=5)",
    }


def test_ordinary_hyperparameters_stay_visible():
    assert recordable(VISIBLE) == VISIBLE


def test_a_text_that_equals_a_secret_of_the_environment_is_hidden(monkeypatch):
    variables = {"MY_PASSWORD": "pear", "HF_TOKEN": S, "USE_AUTH": "true", "PWD": "/home/me/work"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = {"a": "pear", "b": "appears", "c": f"x{S}x", "d": "true", "e": "/home/me/work"}
    assert recordable(config) == {**config, "a": "(hidden)", "c": "x(hidden)x"}


@pytest.mark.skipif(IS_KERAS_2, reason="that stack has no pydantic 2")
def test_the_fields_of_a_pydantic_model_are_read():
    import pydantic

    class Settings(pydantic.BaseModel):
        depth: int = 2
        api_key: str = S
        login: pydantic.SecretStr = pydantic.SecretStr(S)

    expected = {"depth": 2, "api_key": "(hidden)", "login": "**********"}
    assert recordable({"settings": Settings()}) == {"settings": expected}


def test_cycles_and_large_values_are_described():
    cyclic, array = {"depth": 2}, np.zeros((1000, 1000), "float32")
    cyclic["parent"] = cyclic
    nested = []
    for _ in range(5000):
        nested = [nested]
    config = {"tree": cyclic, "few": np.arange(3), "list": [[0] * 100] * 1000, "array": array}
    shown = recordable({**config, "nested": nested, "text": "a" * 10**6})
    assert shown["tree"] == {"depth": 2, "parent": "(a dict that holds itself)"}
    assert (shown["few"], shown["list"]) == ([0, 1, 2], "(a list of 1,000 items)")
    assert shown["array"].startswith("(an array of float32, shape (1000, 1000), CRC-32 ")
    assert len(repr(shown)) < 500
    array[5, 5] = 1
    assert recordable(config)["array"] != shown["array"]


def test_a_value_that_cannot_be_read_is_named():
    np.savez("arrays.npz", a=[1])
    with np.load("arrays.npz") as closed:
        pass
    assert recordable({"data": closed, "depth": 2}) == {"data": "(a NpzFile)", "depth": 2}


def test_no_file_of_a_run_and_nothing_sent_to_wandb_has_a_secret(monkeypatch, warnings_logged):
    monkeypatch.setattr("sys.argv", ["train.py", "--db_pass", S])
    config = {f"case_{number}": case for number, case in enumerate(SECRETS)}
    config.update(VISIBLE, run_dir="run", resume=True, wandb=True, itself=config)
    config["wandb_params"] = {"run_name": f"train --token={S}"}
    for _ in range(2):
        as_a_new_process()
        fit(constant_model(), [1], CallbackFactory.from_hyperparams(config))
    assert finished_run().config["sort_key"] == "createdAt"
    assert yaml.safe_load(Path("run/config.yml").read_text())["command"] == VISIBLE["command"]
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter" in path.read_bytes()] == []
    assert [each for each in warnings_logged() if "is now" in each] == []
