import pytest

from fitrig.callbacks.compat.version import BACKEND


@pytest.fixture(autouse=True)
def _without_inductor(request):
    """`torch.compile` traces as ever, but spends minutes on C++ only for a test that asks."""
    if BACKEND != "torch" or request.node.get_closest_marker("inductor"):
        yield
        return
    import torch

    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield
