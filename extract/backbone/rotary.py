"""Rotary positions over time, rows and columns."""

import torch
from torch import Tensor

from tapjepa.core.nn.block import Rotation

PRETRAINING_GRID = 16


def paired_halves(head_width: int) -> Tensor:
    """The order of channels, evens and then odds, that puts Meta's pairs half a head apart.

    Attention is unchanged when q and k share an order, and halves swap faster than neighbours.
    """
    return torch.arange(head_width).view(-1, 2).T.flatten()


def slice_rotation(
    times: range,
    grid: tuple[int, int],
    head_width: int,
    version_2_1: bool,
    rescale: bool,
    device: torch.device,
) -> Rotation:
    """The factors for the tokens of these time slices, in time, row, column order."""
    axes = [torch.tensor(times, dtype=torch.float64)]
    for side in grid:
        stretch = (PRETRAINING_GRID - 1) / max(side - 1, 1) if rescale else 1
        axes.append(torch.arange(side, dtype=torch.float64) * stretch)
    positions = torch.cartesian_prod(*axes)

    pairs = head_width // 3 // 2
    channels = torch.arange(2 * pairs, dtype=torch.float64)
    # V-JEPA 2 gives the two channels of a pair different angles. That is no true rotation, but
    # its weights were trained so.
    frequencies = 10000 ** -((channels // 2 if version_2_1 else channels % pairs) / pairs)
    angles = torch.zeros(len(positions), head_width, dtype=torch.float64)
    angles[:, : 6 * pairs] = (positions[:, :, None] * frequencies).flatten(1)

    angles = angles[None, :, None, None, paired_halves(head_width)]
    signs = torch.tensor([-1, 1]).repeat_interleave(head_width // 2)
    return Rotation(*(x.to(device, torch.float32) for x in (angles.cos(), angles.sin() * signs)))
