import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from fitrig.training import Experiment, export, load_predictor
from fitrig.training.serving.formats import format_named
from tests.support.command_line import run_here
from tests.support.files import read_json, snapshot
from tests.support.processes import run_python
from tests.support.runtimes import int8_kernels

pytest.importorskip("nncf")
pytestmark = pytest.mark.xdist_group("serving")

IMAGES = np.random.RandomState(0).randint(0, 256, (35, 10, 8, 3), "uint8")


def chances(path, images=IMAGES):
    return [row["probabilities"]["red"] for row in load_predictor(path).predict(images)]


@pytest.mark.parametrize("name", ["keras", "saved_model", "onnx", "openvino"])
def test_each_format_takes_raw_images_in_any_batch_size(run, name, capsys):
    assert run_here("export", run, "--format", name) == 0
    printed = capsys.readouterr().out
    assert re.search(
        r"accuracy +100.00% +100.00% .*\n +size +[\d.]+ MB +[\d.]+ MB .*\n +latency", printed
    )
    folder = Path(run, "export", name)
    assert chances(folder) == pytest.approx(chances(run), abs=1e-5)
    best = Path(read_json(f"{run}/summary.json")["best"]["checkpoint"]).name
    assert read_json(folder / "fitrig.json")["checkpoint"] == best


def test_int8_is_smaller_runs_int8_kernels_and_needs_no_tensorflow(run):
    whole, small = export(run, "openvino"), export(run, int8=True, max_drop=0)
    assert small.exported["accuracy"] == small.original["accuracy"]
    sizes = [(each.path / "model.bin").stat().st_size for each in (whole, small)]
    assert sizes[1] < 0.3 * sizes[0]
    assert [int8_kernels(each.path) for each in (whole, small)] == [0, 3]
    onnx = export(run, "onnx", int8=True, checkpoint="last")
    assert onnx.exported["bytes"] < 0.6 * onnx.original["bytes"]

    off = dict.fromkeys(["NNCF_CI", "OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"])
    result = run_python(
        "import json, os, sys, numpy; from fitrig.training import load_predictor\n"
        f"for path in {[str(small.path), str(onnx.path)]}:\n"
        "    load_predictor(path).predict(numpy.zeros((10, 8, 3), 'uint8'))\n"
        f"print(json.dumps(['tensorflow' in sys.modules, *map(os.environ.get, {list(off)})]))",
        **{**off, "NNCF_CI": ""},  # The user's own setting. NNCF itself is not imported here.
    )
    assert json.loads(result.stdout or "null") == [False, "", "1", "1"], result.stderr


def test_signals_can_still_be_handled_once_openvino_has_come_and_gone(run):
    result = run_python(
        "import gc, signal; from fitrig.training import load_predictor\n"
        f"predictors = [load_predictor({str(export(run, 'openvino').path)!r}) for _ in 'ab']\n"
        "while predictors: predictors.pop(0); gc.collect()\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('handled'))\n"
        "signal.raise_signal(signal.SIGTERM)"
    )
    assert result.stdout == "handled\n", result.stderr


@pytest.mark.parametrize("name", ["openvino", "onnx"])
def test_max_drop_puts_a_harmful_layer_back_to_floats(name):
    """The class is in a feature so much smaller than the other that int8 rounds it away."""
    Path("fine.py").write_text(
        "import keras, numpy as np\n"
        "def net(shape, classes):\n"
        "    given = lambda rows: keras.initializers.Constant(np.array(rows, 'float32'))\n"
        "    first = keras.layers.Dense(2, 'relu', False, given([[0, 0], [-1e3, 1e3]]))\n"
        "    last = keras.layers.Dense(2, None, False, given([[1, -1], [-1, 1]]))\n"
        "    return keras.Sequential([keras.Input(shape), first, last])\n"
    )
    y = np.arange(200) % 2
    x = np.stack([np.linspace(-50, 50, 200), (y - 0.5) / 100], axis=1)
    np.savez("fine.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    sys.modules.pop("fine", None)
    data, model = {"name": "npz", "path": "fine.npz"}, {"name": "fine:net"}
    Experiment(
        run_dir="a", epochs=1, data=data, model=model, optimizer={"learning_rate": 1e-9}
    ).train()
    with pytest.raises(OSError, match="probabilities differ from the Keras model's"):
        export("a", name, int8=True)
    assert not Path("a/export").exists()
    assert export("a", name, int8=True, max_drop=0.01).exported["accuracy"] == 1


def test_a_failed_export_leaves_the_run_and_the_earlier_export(run, monkeypatch, capsys):
    export(run, "onnx")
    before = snapshot(run)

    def fill_the_disk(converted, folder):
        (folder / "model.onnx").write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(format_named("onnx"), "save", fill_the_disk)
    assert run_here("export", run, "--format=onnx") == 1
    assert "No space left" in capsys.readouterr().err
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=onx"], "Did you mean 'onnx'"),
        (["--format=keras", "--int8"], "int8 is for the formats openvino and onnx"),
        (["--max-drop=0.01"], "needs int8"),
        (["--int8", "--max-drop=1"], "One point is 0.01"),
        (["--checkpoint=lats"], "Did you mean 'last'"),
        (["--format=openvino"], "Run: pip install 'fitrig[export]'"),
    ],
)
def test_bad_input_is_named(run, flags, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert run_here("export", run, *flags) == 2
    assert message in capsys.readouterr().err
    assert not Path(run, "export").exists()
