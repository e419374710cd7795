"""Jobs of JAX's and PyTorch's processes. What the workers run and assert is in scripts.py."""

import pytest

from fitrig.callbacks.compat.version import BACKEND, WRAPS_IN_DDP

if BACKEND != "jax" and not WRAPS_IN_DDP:
    pytest.skip("a JAX feature, and one of PyTorch from Keras 3.16 on", allow_module_level=True)

import numpy as np

from tests.callbacks.workers import scripts
from tests.support.files import list_checkpoints, read_json
from tests.support.ranks import Job

pytestmark = pytest.mark.slow
torch_only = pytest.mark.skipif(BACKEND != "torch", reason="a PyTorch feature")
in_one_job = pytest.mark.xdist_group("one job")

# They share one job, since starting it takes longer than most of them.
SCRIPTS = [
    scripts.rows_are_means_over_all_workers,
    scripts.the_slow_worker_is_named_and_throughput_counts_all_samples,
    scripts.workers_do_not_meet_at_each_step,
    scripts.a_stopped_run_resumes_to_the_weights_of_stock_keras,
    scripts.a_resume_inside_an_epoch_is_exact,
    scripts.another_experiment_is_refused_on_all_and_gets_its_own_folder_with_id,
    scripts.a_run_of_each_release_resumes,
    scripts.all_workers_meet_a_request_at_one_step_and_a_fork_ends_as_its_parent,
    scripts.stop_training_on_one_worker_stops_all,
    scripts.a_loss_that_is_not_finite_on_one_worker_stops_all,
    scripts.a_batch_that_is_bad_on_one_worker_is_skipped_by_all,
    scripts.layers_have_all_workers_gradients_and_the_chief_is_profiled,
    scripts.a_failed_write_is_raised_on_all,
    scripts.a_run_that_fitrig_names_has_one_folder,
    scripts.queues_and_layer_taps_see_all_workers,
    scripts.validation_inside_epochs_and_afterwards_counts_all_workers,
    scripts.a_run_in_a_bucket_resumes_on_new_disks_and_counts_all_tokens,
    scripts.a_wait_for_uploads_is_no_hang_and_a_rolling_checkpoint_follows_the_chiefs_clock,
    scripts.leave_runs_for_another_job,
]
if BACKEND == "jax":
    SCRIPTS += [
        scripts.damage_to_any_workers_shards_is_found,
        scripts.a_pod_may_number_its_processes_otherwise_than_their_cpus,
        scripts.jax_hears_of_a_preemption_too,
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def job(folder):
    return Job(folder, 2, *SCRIPTS, torchrun=BACKEND == "torch")


@in_one_job
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_two_workers(job, script):
    job.check(script)
    assert set(job.exit_codes) == {0}, job.output


@in_one_job
@pytest.mark.usefixtures("job")
def test_a_checkpoint_opens_on_one_device_and_with_other_workers(folder):
    for format in scripts.FORMATS:
        model = scripts.new_model()
        model.load_weights(list_checkpoints(folder / f"moved_{format}/checkpoints")[0])
        assert np.array_equal(model.get_weights()[0], np.load(folder / f"moved_{format}.npy"))
    other = Job(folder, 3, scripts.resume_those_runs, scripts.a_resume_inside_an_epoch_is_exact)
    other.check(scripts.resume_those_runs)
    other.check(scripts.a_resume_inside_an_epoch_is_exact)
    assert "workers" in other.output


@pytest.mark.parametrize("script", [scripts.one_dies, scripts.one_hangs, scripts.one_raises])
def test_a_lost_worker_ends_the_others(tmp_path, script):
    job = Job(tmp_path, 2, script)
    assert job.exit_codes[0] not in (0, None), job.output
    assert read_json(tmp_path / "run/summary.json")["status"] == "failed"
    assert scripts.steps_saved(tmp_path / "run") == [5]
    assert "has not answered for 8 s" in job.output or script is not scripts.one_hangs


@torch_only
def test_torchruns_signal_saves_the_run_though_a_loader_has_workers(tmp_path):
    job = Job(tmp_path, 2, scripts.torchrun_is_told_to_stop, torchrun=True)
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["status"] == "interrupted", job.output
    assert scripts.steps_saved(tmp_path / "run") == [summary["steps"]]


@torch_only
def test_callbacks_on_one_rank_only(tmp_path):
    job = Job(tmp_path, 2, scripts.only_the_chief_has_callbacks)
    job.check(scripts.only_the_chief_has_callbacks)
    assert "not every worker has fitrig's callbacks" in job.output
