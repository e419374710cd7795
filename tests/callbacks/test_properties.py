"""What must hold for any input, tried on seeded random ones against plain arithmetic."""

import json
import math
import os
import random
from fractions import Fraction
from pathlib import Path

import pytest

from fitrig.callbacks import CheckpointCallback
from fitrig.callbacks.checkpoint.format import DamagedCheckpointError, verify
from fitrig.callbacks.core.executions import Execution
from fitrig.callbacks.core.periods import Period, Trigger
from fitrig.callbacks.core.progress import Progress
from fitrig.callbacks.core.readings import Mean, Peak
from fitrig.callbacks.core.rows import RowCutter
from fitrig.callbacks.scores.retention import Retention
from tests.support.models import constant_model, fit, on_one_backend


def cases(count=300):
    return map(random.Random, range(count))


def test_a_period_fires_once_for_each_multiple_crossed():
    for draw in cases():
        length, in_epochs = draw.randint(8, 40), draw.random() < 0.5
        amount = Fraction(draw.randint(1, 12), draw.randint(1, 8))
        amount += 0 if in_epochs else 1  # No step may hold two multiples.
        phase, progress = 0 if in_epochs else draw.randint(0, 30), Progress()
        progress.fix_epoch_length(length)
        progress.advance(start := draw.randint(0, 50), 0.0)  # As a resume does.
        trigger, fired = Trigger(Period.parse(f"{amount}{'ep' * in_epochs}"), phase), []
        trigger.start(progress)
        for _ in range(30):
            steps = draw.randint(1, 25)
            progress.advance(steps, 0.0)
            reached = trigger.reached(progress)
            assert all(progress.step - steps < step <= progress.step for step in reached)
            fired += reached
        period = amount * length if in_epochs else amount
        multiples = (math.ceil(phase + k * period) for k in range(int(progress.step / period) + 1))
        assert fired == [step for step in multiples if start < step <= progress.step]


def test_windows_merge_exactly_however_steps_are_grouped_or_resumed():
    for draw in cases():
        # Whole numbers, whose sums have no rounding to depend on the order.
        losses = [float(draw.randint(0, 1000)) for _ in range(60)]
        sizes = [draw.randint(1, 8) for _ in losses]
        period, progress, rows, state = draw.randint(1, 25), Progress(), [], None
        while progress.step < len(losses):
            if state is None or draw.random() < 0.2:
                cutter = RowCutter(Period(period), progress)
                cutter.trigger.start(progress)
                cutter.window.set_state(json.loads(state or '{"steps": 0, "values": {}}'))
            part = slice(progress.step, progress.step + draw.randint(1, 20))
            execution, logs = Execution(len(losses[part])), {}
            execution.recorded = True
            execution.publish(logs, "loss", Mean.of(losses[part], sizes[part]))
            execution.publish(logs, "top", Peak(losses[part]))
            progress.advance(execution.steps, 0.0)
            cutter.add(execution, logs)
            rows, state = rows + cutter.rows, json.dumps(cutter.window.get_state())
        cutter.flush()
        expected = []
        for start in range(0, len(losses), period):
            values, counts = losses[start : start + period], sizes[start : start + period]
            mean = sum(value * count for value, count in zip(values, counts)) / sum(counts)
            expected.append((start + len(values), {"loss": mean, "top": max(values)}))
        assert [(row.step, row.values) for row in rows + cutter.rows] == expected


def test_retention_never_drops_the_newest_or_the_best():
    for draw in cases():
        last, best = draw.choice([(1, None), (3, None), (None, 1), (None, 3), (2, 2)])
        mode, scores, present = draw.choice(["max", "min"]), {}, set()
        for step in range(1, 25):
            score = draw.choice([None, math.nan, math.inf, *range(8)])
            scores.update({} if score is None else {step: score})
            present = Retention(last, best).kept([*present, step], scores, mode)
            finite = [each for each in scores if math.isfinite(scores[each])]
            ranked = sorted(finite, key=scores.get, reverse=mode == "max")  # Ties keep their order.
            newest = last or (1 if ranked else step)  # `keep_best` alone waits for a score.
            assert present == {*list(range(1, step + 1))[-newest:], *ranked[: best or 1]}


@on_one_backend
@pytest.mark.slow
def test_a_checkpoint_cut_at_any_byte_or_with_a_changed_bit_is_never_accepted():
    fit(constant_model(), [1, 2], [CheckpointCallback(2)])
    (path,) = Path("checkpoints").iterdir()
    whole = path.read_bytes()
    assert verify(path)
    for draw in cases(150):
        at = draw.randrange(len(whole))
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :])
        with pytest.raises(DamagedCheckpointError, match="is damaged"):
            verify(path)
    path.write_bytes(whole)
    for size in reversed(range(len(whole))):
        os.truncate(path, size)
        with pytest.raises(DamagedCheckpointError):
            verify(path)
