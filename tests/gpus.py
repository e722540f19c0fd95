"""The `gpu` fixture: the real card where there is one, and otherwise each simulated card."""

from contextlib import contextmanager

import pytest
import torch

from tests.simulated_gpu import H100, T4, Card, Gpu, simulated_gpu

CARDS = {"real": None} if torch.cuda.is_available() else {"sm_90": H100, "sm_75": T4}


@pytest.fixture(params=CARDS.values(), ids=CARDS)
def gpu(request):
    """A `Gpu`, which is `cuda:0` for the length of the test."""
    if request.param is not None:
        with simulated_gpu(request.param) as simulated:
            yield simulated
        return
    real = torch.cuda.get_device_properties(0)
    yield Gpu(Card(real.name, (real.major, real.minor), real.total_memory), False, [])


@contextmanager
def never_waiting():
    """Make any operation that would block the host an error, on a real or a simulated card."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
