"""What each worker of a job runs. The assertions hold on every one of them."""

import contextlib
import functools
import io
import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from fitrig.callbacks import (
    CallbackFactory,
    DebugCallback,
    DivergedError,
    OutfeedQueue,
    OutFeedQueueCallback,
    factory,
)
from fitrig.callbacks.backends import variables
from fitrig.callbacks.backends.clusters import cluster_of
from fitrig.callbacks.buckets.bucket import Bucket
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.checkpoint.format import read_metadata
from fitrig.callbacks.checkpoint.writer import FileImage
from fitrig.callbacks.compat.version import BACKEND, keras
from fitrig.callbacks.core.schedule import Schedule
from fitrig.callbacks.run import requests
from fitrig.callbacks.run.saver import RunSaver
from tests.callbacks.test_releases import FIXTURES, RELEASES
from tests.support.clocks import Clock, Takes
from tests.support.files import list_checkpoints, read_json, read_rows, step_in_name
from tests.support.models import (
    Signaller,
    Spy,
    blobs,
    constant_model,
    fit,
    learning_model,
    losses,
    set_seed,
)
from tests.support.ranks import RANK, SIZE
from tests.support.requests import Asks
from tests.support.resuming import as_a_new_process, untimed

IS_LAST = RANK == SIZE - 1
FORMATS = ["h5", "orbax"] if BACKEND == "jax" else ["h5"]


def distribute(sharded=False):
    """With `sharded`, no process of JAX's holds the whole of the first kernel."""
    keras.utils.set_random_seed(0)
    if BACKEND != "jax":
        return
    of = keras.distribution
    if sharded:
        layouts = of.LayoutMap(of.DeviceMesh((SIZE, 2), ["batch", "model"], of.list_devices()))
        layouts["first.*kernel"] = ("batch", "model")
        distribution = of.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    else:
        distribution = of.DataParallel()
    distribution.auto_shard_dataset = False
    of.set_distribution(distribution)


def meet():
    cluster_of(None).sum([0])


def listed(run_dir, **settings):
    settings = {"run_dir": run_dir, "worker_timeout_seconds": 120, **settings}
    return CallbackFactory.from_hyperparams(settings)


def steps_saved(run_dir):
    return [step_in_name(path) for path in list_checkpoints(Path(run_dir, "checkpoints"))]


def new_model(fused=1):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    parts = [
        layers.Dense(8, name="first"),
        layers.BatchNormalization(name="norm"),
        layers.Dropout(0.2, name="drop"),
        layers.Dense(1, name="last"),
    ]
    model = keras.Sequential([keras.Input((12,)), *parts], name="model")
    model.compile(keras.optimizers.Adam(0.02), "mse", steps_per_execution=fused)
    return model


def train(callbacks, fused=1, epochs=3):
    """Trains on data, in an order and with dropout that are each worker's own. Returns weights."""
    model = new_model(fused)
    keras.utils.set_random_seed(10 + RANK)
    x = np.random.normal(size=(48, 12)).astype("float32")
    more = {"validation_data": (x[:8], x[:8, 0]), "verbose": 0, "callbacks": callbacks}
    history = model.fit(x, x[:, 0], batch_size=4, epochs=epochs, **more).history
    return [variables.view(each).tolist() for each in model.weights], untimed(history)


def stopper(at_call):
    numbers = [signal.SIGTERM] * IS_LAST
    return Signaller("on_train_batch_begin", *numbers, at_call=at_call)


def logs_of(run_dir):
    rows = [untimed(row) for row in read_rows(f"{run_dir}/metrics.jsonl")]
    rows = [{key: value for key, value in row.items() if key != "slowest_worker"} for row in rows]
    return rows, Path(run_dir, "steps.jsonl").read_text()


def rows_are_means_over_all_workers():
    distribute()
    values = np.arange(40) + 100 * RANK  # The loss of step s is 2s - 1.5, and 50 for the ranks.
    for name, others in (("ahead", []), ("waiting", [Spy()] * IS_LAST)):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            callbacks = [*listed(name, log_every=5), *others]
            constant_model().fit(*losses(values), 2, shuffle=False, callbacks=callbacks)
        assert bool(printed.getvalue()) == (RANK == 0)
        steps = [row["loss"] for row in read_rows(f"{name}/steps.jsonl")]
        assert steps == [2 * step + 48.5 for step in range(1, 21)]
        rows = [row["loss"] for row in read_rows(f"{name}/metrics.jsonl")]
        assert rows == [54.5, 64.5, 74.5, 84.5]
    hardware = read_json("ahead/summary.json")["hardware"]
    expected = (2, 4, {"batch": 4}) if BACKEND == "jax" else (2, 2, None)
    assert (hardware["workers"], hardware["devices"], hardware["mesh"]) == expected


def the_slow_worker_is_named_and_throughput_counts_all_samples():
    distribute()

    def batches():
        for _ in range(20):
            time.sleep(0.05 * IS_LAST)
            # JAX needs the same size on all.
            yield losses([1] * (4 if BACKEND == "jax" else 2 + 4 * RANK))

    model = constant_model()
    model.fit(*losses([1] * 4), verbose=0, callbacks=listed("warm"))
    model.fit(batches(), shuffle=False, verbose=0, callbacks=listed("slow", log_every=10))
    *_, row = read_rows("slow/metrics.jsonl")
    assert (row["slowest_worker"], row["worker_lag_seconds"] > 0.02) == (1, True)
    # Eight samples a step. The time is the run's own, so that a busy machine does not matter.
    history, seconds = model.history.history, read_json("slow/summary.json")["seconds"]
    assert history["throughput"][0] * seconds / 20 == pytest.approx(8, rel=0.2)


def workers_do_not_meet_at_each_step():
    distribute()
    cluster, model = cluster_of(None), constant_model()
    with mock.patch.object(cluster, "sum", wraps=cluster.sum) as meetings:
        counts = []
        for steps in (20, 320):
            meetings.reset_mock()
            fit(model, [1] * 2 * steps, listed(f"meet_{steps}"), batch_size=2)
            counts.append(meetings.call_count)
    assert counts[1] - counts[0] < 150


def a_stopped_run_resumes_to_the_weights_of_stock_keras():
    distribute(sharded=True)
    for format, fused in zip(FORMATS, (1, 3)):
        settings = {"checkpoint_format": format, "checkpoint_every": 9, "log_every": 4}
        stock, _ = train([], fused)
        unbroken = train(listed(f"unbroken_{format}", **settings), fused)
        assert unbroken[0] == stock
        name, settings = f"stopped_{format}", {**settings, "resume": True, "keep_last": 2}
        for at_call in (2, 5 // fused):
            with pytest.raises(SystemExit, match="143"):
                train([*listed(name, **settings), stopper(at_call)], fused)
            summary = read_json(f"{name}/summary.json")
            assert (summary["status"], summary["steps"]) == ("interrupted", steps_saved(name)[-1])
        assert train(listed(name, **settings), fused) == unbroken
        assert logs_of(name) == logs_of(f"unbroken_{format}")
        assert len(read_json(f"{name}/summary.json")["resumes"]) == 2


def a_resume_inside_an_epoch_is_exact():
    distribute()
    whole, cut = f"whole_{SIZE}", f"cut_{SIZE}"
    unbroken = train(listed(whole, checkpoint_every=5), epochs=1)
    if RANK == 0:
        shutil.copytree(whole, cut)
        for path in list_checkpoints(Path(cut, "checkpoints"))[1:]:
            path.unlink()
    meet()
    assert train(listed(cut, checkpoint_every=5, resume=True), epochs=1) == unbroken


def another_experiment_is_refused_on_all_and_gets_its_own_folder_with_id():
    def trial(run_dir, loss, epochs=1):
        as_a_new_process()
        model = constant_model(loss=loss)
        fit(model, [1 + RANK] * 4, listed(run_dir, resume=True), batch_size=2, epochs=epochs)

    distribute()
    trial("one", "mae")
    with pytest.raises(ValueError, match="loss was 'mae' and is now 'mse'"):
        trial("one", "mse", epochs=2)
    for loss, epochs in (("mae", 1), ("mse", 1), ("mae", 2)):
        trial("trials/{id}", loss, epochs)
    meet()
    assert sorted(read_json(each)["steps"] for each in Path("trials").glob("*/*y.json")) == [2, 4]


def train_on_halves(callbacks):
    distribute()
    set_seed()
    x, y = (part[RANK::SIZE] for part in blobs())
    model = learning_model(optimizer=keras.optimizers.Adam(0.05))
    model.fit(x, y, 4, 3, 0, callbacks, shuffle=False)
    return np.concatenate([variables.view(each).ravel() for each in model.weights])


def a_run_of_each_release_resumes():
    unbroken = train_on_halves([])
    for release in RELEASES:
        if RANK == 0:
            shutil.copytree(FIXTURES / release / f"workers_{BACKEND}", release)
        meet()
        resumed = train_on_halves(listed(release, resume=True))
        np.testing.assert_allclose(resumed, unbroken, atol=1e-4)
        assert [each["step"] for each in read_json(f"{release}/summary.json")["resumes"]] == [7]


def all_workers_meet_a_request_at_one_step_and_a_fork_ends_as_its_parent():
    distribute()
    asks = [Asks(run_directory("asked"), 5, "stop")] * (RANK == 0)
    with mock.patch.object(requests, "_SECONDS_BETWEEN_LOOKS", 0), pytest.raises(
        SystemExit
    ) as stop:
        train([*asks, Spy(), *listed("asked")])
    assert (stop.value.code, steps_saved("asked")) == (4, [5])
    assert all(each.answer().startswith("Stopped at step 5") for each in asks)
    meet()
    as_a_new_process()
    assert train(listed("branch", fork_from="asked@5")) == train(listed("trunk"))


def stop_training_on_one_worker_stops_all():
    distribute()

    class Stop(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 5 and IS_LAST:
                self.model.stop_training = True

    model = constant_model()
    fit(model, [1] * 40, [*listed("halted", checkpoint_every=10), Stop()], batch_size=2, epochs=2)
    steps = int(variables.view(model.optimizer.iterations))
    assert 6 <= steps <= 10
    assert steps == steps_saved("halted")[-1]


def a_loss_that_is_not_finite_on_one_worker_stops_all():
    distribute()
    values = np.where((np.arange(60) == 24) & IS_LAST, np.inf, 1)
    with pytest.raises(DivergedError, match="step 13"):
        fit(constant_model(), values, listed("diverged", checkpoint_every=10), batch_size=2)
    assert (steps_saved("diverged"), len(read_rows("diverged/steps.jsonl"))) == ([10], 13)


def a_batch_that_is_bad_on_one_worker_is_skipped_by_all():
    def run(batches, callbacks):
        model = new_model(fused=4)
        keras.utils.set_random_seed(10 + RANK)
        x = np.random.normal(size=(26, 4, 12)).astype("float32")
        y = x[..., :1].copy()
        y[[14, 25], 0] = 1000 if IS_LAST else 0
        data = (each[batches].reshape(-1, each.shape[-1]) for each in (x, y))
        model.fit(*data, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return [variables.view(each).tolist() for each in model.weights]

    distribute(sharded=True)
    expected = run([*range(14), *range(15, 25)], [])
    settings = {"on_spike": "skip", "resume": True, "layer_stats_every": 7}
    with pytest.raises(SystemExit):
        run(slice(None), [*listed("skipped", **settings), stopper(5)])
    assert run(slice(None), listed("skipped", **settings)) == expected
    rows = read_rows("skipped/incidents.jsonl")
    assert [(row["step"], row["samples"]) for row in rows] == [(n, 8) for n in (15, 25, 39, 49)]
    assert all(row["layer"] in ("first", "norm", "last") for row in rows)
    assert [row["step"] for row in read_rows("skipped/layers.jsonl")[::3]] == [*range(7, 49, 7)]
    saved = np.load(f"skipped/{rows[0]['batch']}")
    assert (saved["y"][4].item(), saved["indices"].tolist()) == (1000, [56, 57, 58, 59] * 2)

    with pytest.raises(DivergedError, match="step 15"):
        run(slice(None), listed("spiked", on_spike="stop"))
    assert steps_saved("spiked") == [14]


def layers_have_all_workers_gradients_and_the_chief_is_profiled():
    distribute()
    model, settings = constant_model(), {"layer_stats_every": 2, "profile_steps": [3, 4]}
    model.set_weights([np.ones((1, 1))])
    x = np.full((12, 1), 1 + RANK, "float32")
    model.fit(x, x * -100, 2, verbose=0, callbacks=listed("layers", **settings))
    rows = [list(row.values()) for row in read_rows("layers/layers.jsonl")]
    norms = [[1.5, abs(1 - 0.75 * step), 0.75] for step in (2, 4, 6)]
    assert [row[2:] for row in rows] == norms
    assert os.listdir("layers/profiles") == ["steps_00000003-00000004"]


def a_failed_write_is_raised_on_all():
    distribute()
    full = mock.patch.object(FileImage, "write", side_effect=OSError(28, "No space left"))
    with full, pytest.raises(OSError, match="No space left"):
        fit(constant_model(), [1] * 40, listed("full", checkpoint_every=5), batch_size=2)


def a_run_that_fitrig_names_has_one_folder():
    distribute()
    fit(constant_model(), [1] * 4, CallbackFactory.from_hyperparams(), batch_size=2)
    assert len(os.listdir("runs")) == 1


def queues_and_layer_taps_see_all_workers():
    distribute()
    queue, spy = OutfeedQueue(), Spy()
    model = constant_model(loss=lambda y, p: queue.enqueue(keras.ops.mean(y)) or abs(y - p))
    tap = DebugCallback(OutfeedQueue.of_layer(model, model.layers[0].name), "layer")
    callbacks = [OutFeedQueueCallback(queue, "q"), tap, *listed("queue", per_step="q,grad_norm")]
    fit(model, np.arange(4) + 100 * RANK, [*callbacks, spy], batch_size=2)
    rows = read_rows("queue/steps.jsonl")
    assert [(row["q"], row["grad_norm"]) for row in rows] == [(50.5, 0), (52.5, 0)]
    assert spy.column("layer")[0].shape == (1, 4 if BACKEND == "jax" else 2, 1)


def damage_to_any_workers_shards_is_found():
    distribute(sharded=True)
    settings = {"checkpoint_format": "orbax", "resume": True}
    unbroken = train(listed("damaged", **settings))
    if RANK == 0:
        for path, rank in zip(list_checkpoints(Path("damaged/checkpoints"))[1:], (0, 1)):
            # The workers share the files out in turn, so this takes one of each's.
            listed_files = read_metadata(path)["files"]
            victim = path / list(listed_files)[rank]
            victim.write_bytes(bytes(255 - byte for byte in victim.read_bytes()))
    meet()
    assert train(listed("damaged", **settings)) == unbroken
    assert read_json("damaged/summary.json")["resumes"][0]["step"] == 12


def a_pod_may_number_its_processes_otherwise_than_their_cpus():
    from fitrig.callbacks.backends.jax_cluster import JaxCluster

    with mock.patch("jax.process_index", return_value=SIZE - 1 - RANK):
        cluster = JaxCluster()
    assert cluster.gather(b"from %d" % RANK) == [b"from 1", b"from 0"]


def jax_hears_of_a_preemption_too():
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    distribute()
    with pytest.raises(SystemExit):
        train([*listed("preempted"), stopper(2)])
    for step in range(600):
        meet()
        if reached_preemption_sync_point(step):
            break
        time.sleep(0.05)
    assert step < 599
    signal.raise_signal(signal.SIGTERM)  # JAX's own handler is back, and only takes note.


def validation_inside_epochs_and_afterwards_counts_all_workers():
    from fitrig.training import validate

    distribute(sharded=True)
    for format in FORMATS:
        settings = {"validate_every": 5, "checkpoint_every": 5, "checkpoint_format": format}
        run = f"validated_{format}"
        assert train(listed(run, **settings), epochs=1)[0] == train([], epochs=1)[0]
        meet()
        logged = {r["step"]: r["metrics"] for r in read_rows(f"{run}/validation.jsonl")}
        model = new_model()
        keras.utils.set_random_seed(10 + RANK)
        x = np.random.normal(size=(48, 12)).astype("float32")
        more = {"batch_size": 4, "average": 2, "training_data": x}
        *rows, mean = validate(model, run, x[:8], x[:8, 0], **more).rows
        assert [row["step"] for row in rows] == list(logged) == [5, 10, 12]
        for row in rows:
            # On PyTorch each worker has batch statistics of its own, and a file has the chief's.
            assert (
                row["metrics"] == pytest.approx(logged[row["step"]], rel=1e-5) or BACKEND != "jax"
            )
        model.load_weights(Path(run, mean["checkpoint"]))
        assert model.evaluate(x[:8], x[:8, 0], 4, 0) == pytest.approx(mean["metrics"]["loss"])
        kernel, bias, _, _, moving_mean = map(variables.view, model.weights[:5])
        expected = cluster_of(None).sum((x @ kernel + bias).mean(0)) / SIZE
        assert moving_mean == pytest.approx(expected, abs=1e-5)
        assert len(read_rows(f"{run}/validation.jsonl")) == 7


def a_run_in_a_bucket_resumes_on_new_disks_and_counts_all_tokens():
    distribute()
    for format in FORMATS:
        url = Path(f"bucket_{format}").absolute().as_uri()
        settings = {"resume": True, "checkpoint_format": format, "tokens_per_sample": 10}
        disk = "shared" if format == "orbax" else RANK
        with mock.patch.dict(os.environ, FITRIG_WORK_DIR=f"first_{disk}"), pytest.raises(
            SystemExit
        ):
            train([stopper(15), *listed(url, **settings)], epochs=2)
        with mock.patch.dict(os.environ, FITRIG_WORK_DIR=f"second_{disk}"):
            assert train(listed(url, **settings), epochs=2)[0] == train([], epochs=2)[0]
        run = run_directory(url)
        run.refresh(all_logs=True)
        assert len(run.read_summary()["resumes"]) == 1
        tokens = [row["tokens"] for row in read_rows(run.metrics) if "tokens" in row]
        assert tokens == [480 * SIZE, 960 * SIZE]


def a_wait_for_uploads_is_no_hang_and_a_rolling_checkpoint_follows_the_chiefs_clock():
    def slow_upload(self, path, key):
        time.sleep(2 * key.endswith(".h5"))
        upload(self, path, key)

    distribute()
    upload, url = Bucket.upload, Path("slow_bucket").absolute().as_uri()
    with mock.patch.object(Bucket, "upload", slow_upload):
        fit(
            constant_model(), [1] * 12, listed(url, checkpoint_every=1, worker_timeout_seconds=8), 2
        )
    assert len(list_checkpoints(run_directory(url).checkpoints)) == 6

    clock, seen = Clock(), []
    rolling = functools.partial(Schedule, clock=clock)
    with mock.patch.object(factory, "Schedule", rolling):
        callbacks = [Takes(clock, 240 * (RANK == 0)), Spy(), *listed("rolls")]
    start_writing = RunSaver._start_writing

    def noting(self, path, *arguments, **named):
        seen.append((path.parent.name, step_in_name(path)))
        start_writing(self, path, *arguments, **named)

    with mock.patch.object(RunSaver, "_start_writing", noting):
        fit(constant_model(), [1] * 10, callbacks, 2)
    assert seen == [("rolling", 2), ("rolling", 4), ("checkpoints", 5)]
    assert not Path("rolls/checkpoints/rolling").exists()


def leave_runs_for_another_job():
    distribute(sharded=True)
    for format in FORMATS:
        weights, _ = train(listed(f"moved_{format}", checkpoint_format=format), epochs=1)
        if RANK == 0:
            np.save(f"moved_{format}.npy", weights[0])


def resume_those_runs():
    distribute()
    for format in FORMATS:
        settings = {"checkpoint_format": format, "resume": True}
        weights, _ = train(listed(f"moved_{format}", **settings), epochs=1)
        assert weights[0] == np.load(f"moved_{format}.npy").tolist()
        train(listed(f"moved_{format}", **settings), epochs=2)
        assert steps_saved(f"moved_{format}") == [12, 24]


def only_the_chief_has_callbacks():
    callbacks = listed("chief_only", worker_timeout_seconds=2) if RANK == 0 else []
    fit(constant_model(), [1 + RANK] * 4, callbacks)
    if RANK == 0:
        assert [row["loss"] for row in read_rows("chief_only/steps.jsonl")] == [1] * 4


def _train_until(accident):
    distribute()
    settings = {"checkpoint_every": 5, "worker_timeout_seconds": 8}

    def at_step_7(batch, logs=None):
        if batch == 7 and IS_LAST:
            accident()

    model, hook = constant_model(), keras.callbacks.LambdaCallback(on_train_batch_begin=at_step_7)
    fit(model, [1] * 4, listed("warm_up"), batch_size=2)
    fit(model, [1] * 40, [*listed("run", **settings), hook], batch_size=2)


def one_dies():
    _train_until(lambda: signal.raise_signal(signal.SIGKILL))


def one_hangs():
    _train_until(lambda: time.sleep(300))


def one_raises():
    _train_until(lambda: {}["no such key"])


def torchrun_is_told_to_stop():
    import torch

    def tell_torchrun(batch, logs=None):
        if batch == 7 and IS_LAST:
            os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.02)

    samples = torch.utils.data.TensorDataset(*map(torch.tensor, losses([1] * 10_000)))
    loader = torch.utils.data.DataLoader(samples, 2, num_workers=1)
    hook = keras.callbacks.LambdaCallback(on_train_batch_begin=tell_torchrun)
    constant_model().fit(loader, shuffle=False, verbose=0, callbacks=[*listed("run"), hook])
