"""Starting the processes of a JAX or PyTorch job, on loopback only, for the benchmarks."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import keras

BACKEND = keras.backend.backend()
FORK = multiprocessing.get_context("fork")


def enter_a_network_of_its_own() -> None:
    """Run this script again in a network namespace that has only loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        up = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", ["unshare", "-rn", *up, sys.executable, *sys.argv])


def start(workers: int, devices: int, work: Callable[[int], None]) -> list[Any]:
    """Fork the workers, each of which joins the job and calls `work` with its rank.

    This process must have imported Keras but not used it. `devices` is for each of JAX's workers.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    def join_and_work(rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if BACKEND == "torch":
            import torch

            torch.set_num_threads(1)  # As under torchrun.
            torch.distributed.init_process_group("gloo", f"tcp://{address}", None, workers, rank)
            work(rank)
            return
        import jax

        if devices > 1:  # With fewer threads, XLA hangs under a bare `fit` that runs far ahead.
            os.environ["PJRT_NPROC"] = str(4 * devices)
        jax.config.update("jax_num_cpu_devices", devices)
        if workers > 1:
            jax.distributed.initialize(address, workers, rank, coordinator_bind_address=address)
        work(rank)
        jax.distributed.shutdown()

    children = [FORK.Process(target=join_and_work, args=(rank,)) for rank in range(workers)]
    for child in children:
        child.start()
    return children


def run(workers: int, devices: int, work: Callable[[int], None]) -> None:
    for child in start(workers, devices, work):
        child.join()
        if child.exitcode:
            sys.exit(f"A worker ended with {child.exitcode}")


def distribute(sharded_kernels: str | None = None) -> None:
    """On JAX, split each batch over all devices, and also the kernels that match a pattern."""
    keras.utils.set_random_seed(0)  # All must draw the same weights.
    if BACKEND != "jax":
        return
    of = keras.distribution
    distribution = of.DataParallel()
    if sharded_kernels is not None:
        devices = of.list_devices()
        layouts = of.LayoutMap(of.DeviceMesh((len(devices), 1), ["batch", "model"], devices))
        layouts[sharded_kernels] = ("batch", None)
        distribution = of.ModelParallel(layout_map=layouts, batch_dim_name="batch")
    distribution.auto_shard_dataset = False
    of.set_distribution(distribution)
