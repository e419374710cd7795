"""What OpenVINO really runs."""

from pathlib import Path

from fitrig.training.serving.formats.openvino_ir import compile_model


def int8_kernels(folder):
    """Returns how many convolutions and dense layers the compiled model computes in 8 bits."""
    nodes = compile_model(Path(folder, "model.xml")).get_runtime_model().get_ordered_ops()
    found = [
        (n.rt_info["layerType"].astype(str), n.rt_info["runtimePrecision"].astype(str))
        for n in nodes
    ]
    return sum(
        kind in ("Convolution", "FullyConnected") and bits in ("u8", "i8") for kind, bits in found
    )
