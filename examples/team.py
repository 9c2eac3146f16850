"""The processes that train one model together under torchrun. Without it, the team is one process."""

import contextlib
import os
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, distributed, nn


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Gives each process a GPU of its own, and lets only the first print."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield
        return
    if device.type == "cuda":
        processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if processes > gpus:
            sys.exit(
                f"Each of the {processes} processes needs a GPU, but there are {gpus}. Try --device cpu."
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        with contextlib.redirect_stdout(sys.stdout if leads() else None):
            yield
    finally:
        distributed.destroy_process_group()


def _is_joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def size() -> int:
    return distributed.get_world_size() if _is_joined() else 1


def rank() -> int:
    return distributed.get_rank() if _is_joined() else 0


def leads() -> bool:
    return rank() == 0


def averaging(model: nn.Module) -> nn.Module:
    """The model, with the team's mean as its gradients. Its buffers are left to `share`."""
    return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if _is_joined() else model


def share(*tensors: Tensor) -> None:
    """Replaces these with the first process's."""
    for tensor in tensors if _is_joined() else ():
        distributed.broadcast(tensor, 0)


def greatest(*numbers: float) -> list[float]:
    """Of each number, over the team. What steers the training must be the same for all."""
    values = torch.tensor(numbers, dtype=torch.float64)
    if _is_joined():
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
    return values.tolist()
