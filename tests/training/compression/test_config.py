import pytest

from fitrig.training.compression.config import SparsityParams
from fitrig.training.config.loading import load_config


@pytest.mark.parametrize(
    ("params", "levels"),
    [
        ({"power": 1, "sparsity_init": 0.2}, [0.2, 0.5, 0.8, 0.8]),
        ({}, [0, 0.7, 0.8, 0.8]),
        ({"power": 1, "sparsity_freeze_epoch": 1}, [0, 0.4, 0.4, 0.4]),
        ({"schedule": "exponential", "sparsity_init": 0.2}, [0.2, 0.6, 0.8, 0.8]),
        ({"sparsity_target_epoch": 0}, [0.8] * 4),
        (
            {
                "schedule": "multistep",
                "multistep_steps": [1, 3],
                "multistep_sparsity_levels": [0, 0.3, 0.9],
            },
            [0, 0.3, 0.3, 0.9],
        ),
    ],
)
def test_levels_by_epoch(params, levels):
    schedule = SparsityParams(**{"sparsity_target": 0.8, "sparsity_target_epoch": 2, **params})
    assert [schedule.level_at(epoch) for epoch in range(4)] == pytest.approx(levels)


def test_the_last_update_is_the_first_at_or_after_the_target():
    by_step = {"update_per_optimizer_step": True}
    cases = [({}, 20), (by_step, 13), ({**by_step, "steps_between_updates": 4}, 14)]
    for params, step in cases:
        assert SparsityParams(sparsity_target_epoch=1.25, **params).last_update(10) == step


def test_flags_reach_into_an_entry_and_the_result_is_read_again():
    flags = [("compression.algorithm", "magnitude_sparsity"), ("compression.sparsity_init", "0.1")]
    config = load_config("digits", [*flags, ("compression.params.sparsity_target", "0.7")])
    params = config.compression.magnitude_sparsity.params
    assert (params.sparsity_init, params.sparsity_target) == (0.1, 0.7)
    assert load_config("digits", config.resolved().items()) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantization", "must be entries such as"),
        ("{algorithm: quantisation}", "Did you mean 'quantization'"),
        ("[{algorithm: quantization}, {algorithm: quantization}]", "in two entries"),
        (
            "{algorithm: magnitude_sparsity, params: {sparsity_targt: 1}}",
            "Did you mean 'sparsity_target'",
        ),
        ("{algorithm: magnitude_sparsity, params: {sparsity_target: 80}}", "must be less than 1"),
        ("{algorithm: magnitude_sparsity, sparsity_init: 0.9}", "is above sparsity_target"),
        ("{algorithm: magnitude_sparsity, params: {schedule: multistep}}", "needs one more"),
    ],
)
def test_bad_input_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        load_config("digits", [("compression", text)])
