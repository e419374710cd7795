"""What only an accelerator would meet, on a simulated one."""

import sys

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.backends import device
from fitrig.callbacks.compat.version import BACKEND
from tests.support.files import read_json
from tests.support.models import constant_model, fit, jax_only, keras_3_only
from tests.support.processes import run

pytestmark = keras_3_only


@pytest.mark.slow
def test_the_main_paths_with_deterministic_kernels():
    result = run([sys.executable, "-m", "tests.support.second_device"])
    assert (result.returncode, result.stdout.count("| passed |")) == (0, 8), result.stderr[-5000:]


@jax_only
def test_going_back_to_a_copy_on_the_host_compiles_nothing_again(monkeypatch):
    import jax

    def note(event, seconds, **details):
        is_a_step = "step" in str(details.get("fun_name"))
        compiled.extend([event] * (event.endswith("jaxpr_to_mlir_module_duration") and is_a_step))

    compiled = []
    monkeypatch.setattr(type(device), "accelerators", lambda self: ["GPU"])
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "on_spike": "skip"})
        fit(constant_model(), [1, np.nan, 1, 1], callbacks, epochs=2)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert (len(compiled), read_json("run/summary.json")["steps"]) == (1, 6)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow can be told at any time")
def test_a_gpu_that_is_in_use_already_is_told_what_to_set(monkeypatch):
    if BACKEND == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    else:
        monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
        monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    variable = "XLA_FLAGS='--xla_gpu_det" if BACKEND == "jax" else "CUBLAS_WORKSPACE_CONFIG=:4096:8"
    with pytest.raises(ValueError, match=f"Start the script with: {variable}"):
        CallbackFactory.from_hyperparams({"deterministic_kernels": True})
