"""Averaging a replica's weights over epochs."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch

from tapjepa.core.system.files import write_bytes


def average_probes(paths: Sequence[Path], out: Path) -> None:
    """Write the mean of some saved probes. Whole numbers, such as counters, are the last one's."""
    last = safetensors.torch.load_file(paths[-1])
    sums = {name: t.double() for name, t in last.items() if t.is_floating_point()}
    for path in paths[:-1]:
        tensors = safetensors.torch.load_file(path)
        for name in sums:
            sums[name] = sums[name] + tensors[name]
    means = {name: (total / len(paths)).to(last[name].dtype) for name, total in sums.items()}
    write_bytes(out, safetensors.torch.save(last | means))
