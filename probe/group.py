"""The processes of a data-parallel job: NCCL on GPUs, gloo on CPUs."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from tapjepa.core.system.processes import Rank

T = TypeVar("T")


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if Rank.in_job().total == 1:
        yield
        return
    # An optimiser imports this. Imported once the group exists, it would keep the group's threads
    # alive past `destroy_process_group`, and they can abort a finished process as it exits.
    importlib.import_module("torch._dynamo")
    # The others wait while the first process saves, or waits for a lock.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    yield
    dist.barrier()
    dist.destroy_process_group()


def from_first(value: T) -> T:
    """The first process's value, so that all of them take the same decision."""
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]
