import itertools
import sys

import numpy as np
import pytest

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.models.editing.pipeline import balanced_cuts, suggest_splits
from tests.support.processes import run
from tests.training.models.nets import made


@pytest.mark.slow
def test_stages_and_replicas_on_two_devices():
    result = run([sys.executable, "-m", f"{__package__}.on_two_devices"])
    assert "checked" in result.stdout, result.stderr


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_no_other_cuts_are_better_balanced(stages):
    costs, allowed = np.random.default_rng(stages).integers(1, 50, 10).tolist(), [1, 2, 4, 5, 7, 9]

    def worst(cuts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, 10]))

    cuts = balanced_cuts(costs, allowed, stages)
    assert len(cuts) == stages - 1
    assert worst(cuts) == min(map(worst, itertools.combinations(allowed, stages - 1)))


def test_suggestions_follow_the_work_and_keep_blocks_whole():
    # 192 * 10 and 10 * 10 multiplications, then 10 * 100 and 100 * 3.
    assert suggest_splits(made("mlp", hidden=[10, 10, 100]), 2) == ["dense_2"]
    splits = suggest_splits(made("resnet8", width=4), 3)
    assert [name[:6] for name in splits] in (["stage1", "stage2"], ["stage2", "stage3"])
    assert all(name.endswith(("conv1", "relu2")) for name in splits)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pipeline_splits": "jion"}, "Near names: 'join'.*For 2 balanced stages"),
        ({"pipeline_splits": "pool,join"}, "out of order"),
        ({"pipeline_splits": "join", "recompute": "stem..pool"}, "cuts at 'join'.*splits=logits"),
        ({"pipeline_splits": "join", "pipeline_devices": "CPU:0,CPU:9"}, "has 'CPU:9'"),
        ({"pipeline_splits": "join", "pipeline_devices": "CPU:0"}, "each of 2 stages, not 1"),
        ({"pipeline_devices": "CPU:0"}, "needs model.pipeline_splits"),
        (
            {"pipeline_splits": "shared,inner,inner_conv,inner_norm,join,pool,logits"},
            "makes 8 stages, and there is only",
        ),
    ],
)
def test_bad_splits_are_refused(keys, message):
    with pytest.raises(BadInputError, match=message):
        made("tangled", **keys)
