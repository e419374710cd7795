"""Images that are deep, transparent, large or oddly placed keep their picture, or are refused."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from fitrig.callbacks.core.errors import BadInputError
from fitrig.training.data.batches import evaluation_batches
from fitrig.training.data.images import ImageFormat
from fitrig.training.data.pixels import PixelRule
from fitrig.training.data.signature import Signature, pixel_rule_in
from fitrig.training.data.sources.catalog import data_section
from fitrig.training.serving.inputs import as_samples
from tests.support.command_line import run_here
from tests.support.files import read_json

RAMP = np.tile(np.arange(0, 256, 17), (16, 1))  # From 0 to 255.


def encoded(array, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind)
    return file.getvalue()


def ink(colour):
    return encoded(np.dstack([np.full((16, 16, 3), colour), RAMP]).astype("u1"))


def deep_colour(values):
    return tf.io.encode_png(np.dstack([values] * 3).astype("u2")).numpy()


def write(content, ending="png", count=5):
    for name in "ab":
        Path("images", name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Path("images", name, f"{number}.{ending}").write_bytes(content)


def section(**keys):
    return data_section({"name": "images", "path": "images", **keys})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(lambda: encoded((RAMP / 255).astype("f4"), "TIFF"), RAMP, id="floats to 1"),
        pytest.param(lambda: encoded((RAMP - 100).astype("f4"), "TIFF"), RAMP, id="negative"),
        pytest.param(lambda: encoded(RAMP.astype("i4"), "TIFF"), RAMP, id="32 bits to 255"),
        pytest.param(lambda: encoded(RAMP.astype("u2")), RAMP, id="16 bits to 255"),
        pytest.param(lambda: encoded((RAMP // 17 * 273).astype("u2")), RAMP, id="12 bits"),
        pytest.param(lambda: encoded((RAMP * 257).astype(">u2"), "TIFF"), RAMP, id="16 bits"),
        pytest.param(lambda: encoded((RAMP + 30_000).astype("u2")), RAMP, id="a narrow band"),
        pytest.param(lambda: deep_colour(RAMP // 17 * 273), RAMP, id="12 bits of colour"),
        pytest.param(lambda: ink(0), 255 - RAMP, id="black ink"),
        pytest.param(lambda: ink(255), RAMP, id="white ink"),
    ],
)
def test_training_and_prediction_see_the_picture(content, expected):
    write(content())
    data = section().load(0)
    data.signature.save(Path())
    predicted = as_samples(["images/a/0.png"], Signature.read(Path())).first
    for found in (data.train.first, predicted):
        np.testing.assert_array_equal(found, np.dstack([expected] * 3))


def test_dali_follows_the_rule_too():
    write(ink(0))
    data = section(engine="dali").load(0)
    x = next(iter(evaluation_batches(data.validation, 1, feed=data.feed)))[0]
    np.testing.assert_allclose(x[0, :, :, 0] * 255, 255 - RAMP, atol=1e-3)


def test_one_range_holds_for_the_whole_set_and_can_be_given(warnings_logged):
    write(encoded((RAMP // 17 * 273).astype("u2")))
    Path("images/a/0.png").write_bytes(encoded((RAMP // 17 * 91).astype("u2")))
    assert section().read().train.first.max() == 85  # A darker image stays darker.
    assert "0 is read as black and 4095 as white" in warnings_logged()[0]
    assert section(pixel_range="0,1365").read().train.first.max() == 255
    with pytest.raises(ValueError, match="a higher one"):
        section(pixel_range=[5, 5])


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        (PixelRule(), RAMP.astype("u2")),
        (PixelRule(), RAMP.astype("f4")),
        (PixelRule(integers=(1000, 2000)), RAMP.astype("u2")),
    ],
)
def test_a_picture_that_the_rule_would_lose_is_refused(rule, values):
    with pytest.raises(BadInputError, match=r"x\.tif: its picture would be lost.* 0 to 255"):
        ImageFormat(rule=rule).decode(encoded(values, "TIFF"), "x.tif")


def test_too_many_pixels_are_refused_from_the_header_alone():
    whole = encoded(RAMP.astype("u1"))
    header = b"IHDR" + struct.pack(">II", 9000, 8000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    with pytest.raises(BadInputError, match="9,000 by 8,000 pixels, and the limit is 67 million"):
        ImageFormat((8, 8)).decode(huge, "x.png")


def with_avif_and_links():
    write(encoded(RAMP.astype("u1")))
    for folder in ("images/c", "images/d", "elsewhere"):
        Path(folder).mkdir()
    Image.new("RGB", (16, 16), "white").save("images/c/0.avif")
    Image.new("RGB", (16, 16), "white").save("elsewhere/0.png")
    Path("images/d/0.HEIC").write_text("")
    Path("images/a/linked").symlink_to(Path("elsewhere").absolute())
    Path("elsewhere/again").symlink_to(Path("images/a").absolute())
    Path("images/b/up").symlink_to("..")


def test_avif_and_linked_folders_are_read_and_other_files_are_named(warnings_logged):
    with_avif_and_links()
    source = section().read()
    assert (source.class_names, np.bincount(source.train.y).tolist()) == (list("abc"), [6, 5, 1])
    assert source.train.store.read(11).min() > 250
    (warning,) = warnings_logged()
    assert "left out, for their endings: 1 .heic. No class is made of d." in warning


def test_the_rule_of_a_run_with_none_keeps_high_bytes_and_ignores_transparency():
    Path("inputs.json").write_text("{}")
    rule, random = pixel_rule_in(Path()), np.random.default_rng(0)
    deep = np.arange(2**16, dtype="u2").reshape(256, 256)
    floats = np.arange(-8, 1032, dtype="f4").reshape(26, 40) / 4
    see_through = random.integers(0, 256, (8, 8, 4), "u1")
    for values, kind, expected in [
        (deep, "PNG", deep[..., None] >> 8),
        (floats, "TIFF", np.asarray(Image.fromarray(floats).convert("L"))[..., None]),
        (see_through, "PNG", see_through[..., :3]),
    ]:
        image_format = ImageFormat(channels=expected.shape[-1], rule=rule)
        assert np.array_equal(image_format.decode(encoded(values, kind), "x"), expected)


@pytest.mark.slow
def test_a_run_with_no_rule_goes_on_reading_as_it_did(capsys):
    write(encoded((RAMP * 16).astype("u2")))
    flags = ["--data.name=images", "--data.path=images", "--model.name=mlp", "--run_dir=run"]
    assert run_here("train", *flags, "--epochs=1") == 0
    inputs = read_json("run/assets/inputs.json")
    assert list(inputs.pop("pixels").values()) == [[0, 4095], None, 255, True]
    Path("run/assets/inputs.json").write_text(json.dumps(inputs))  # As fitrig 0.1 wrote it.
    with_avif_and_links()
    write(encoded((RAMP * 16).astype("u2")))
    assert run_here("train", "run", "--resume", "--epochs=2") == 0
    assert read_json("run/assets/inputs.json")["pixels"]["reads_avif_and_links"] is False
    assert as_samples(["images/a/0.png"], Signature.read(Path("run/assets"))).first.max() == 15
    data = section().with_assets(Path("run/assets")).load(0)
    assert data.train.first.max() == 15
