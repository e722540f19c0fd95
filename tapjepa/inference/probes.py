"""A model's probes, kept on the device."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tapjepa.core.arrays import Bytes, Floats, Logits
from tapjepa.core.data.labels import Classes
from tapjepa.core.nn.devices import is_native_precision
from tapjepa.core.recipe import Recipe
from tapjepa.core.scoring.outputs import ByOutput
from tapjepa.core.system.console import say
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.history.recall import recognised
from tapjepa.inference.export.saved_model import ProbeId, SavedModel
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape

MOST_MEMORY_FOR_PROBES = 0.6
PARAMETER_BYTES = 4


class ClipScores(NamedTuple):
    """What a model's probes make of one clip."""

    fused: Floats | None
    """The scores after both stages of fusion, if the clip is to be answered."""
    recognised: Floats | None
    """With history: the probability that each annotated class is shown."""
    continuous: ByOutput
    """The probabilities of the continuous outputs, if the model has them."""


class ResidentProbes:
    """Scores records with every probe of a model. Probes that do not fit are loaded as needed."""

    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self._document = document = saved.document
        self._runners = [
            ProbeRunner(
                ProbeShape(
                    _in_supported_precision(device, run.recipe), document.layout, run.classes
                ),
                device,
                saved.folders,
            )
            for run in document.runs
        ]
        self._device, self._paths = device, {p: saved.probe_path(p) for p in saved.probes()}
        self.classes = Classes.union([run.classes for run in document.runs])
        self.objective = self._ensemble({}).objective

        self._loaded: dict[ProbeId, nn.Module] = {}
        room = MOST_MEMORY_FOR_PROBES * self._runners[0].device_bytes
        # The last epochs come first, because they also read the scan.
        for probe in sorted(self._paths, key=lambda probe: -probe.epoch):
            room -= PARAMETER_BYTES * self._runners[probe.run].parameters
            if room > 0:
                self._loaded[probe] = self._runners[probe.run].load_probe(self._paths[probe])
        self.all_fit = len(self._loaded) == len(self._paths)
        if not self.all_fit:
            say(
                f"Only {len(self._loaded)} of {len(self._paths)} probes fit in memory, so the rest "
                "are read again and again. `tapjepa export --average` makes a smaller model."
            )

    def read(self, records: Sequence[Bytes], are_answered: bool) -> list[ClipScores]:
        """Score some clips. Clips that only feed the scan need fewer probes than answered clips."""
        runs, fused = self._document.runs, None
        scanners = {
            place: [ProbeId(place, replica, run.epochs[-1]) for replica in run.replicas]
            for place, run in enumerate(runs)
            if run.recognises or run.calibration
        }
        needed = self._paths if are_answered else chain.from_iterable(scanners.values())
        logits = self._logits(list(needed), records)
        if are_answered:
            ensemble = self._ensemble(logits)
            mixtures = ensemble.mixtures(self._document.recipe.fusion)
            fused = ensemble.fuse(np.arange(len(records)), mixtures)
        shown, continuous = None, ByOutput()
        for place, probes in scanners.items():
            outputs = self._runners[place].shape.outputs
            scanned = np.stack([logits[probe][:, outputs.scan_columns] for probe in probes])
            chances = outputs.mean_probabilities(scanned)
            if runs[place].recognises:
                shown = recognised(chances, self.classes)
            if runs[place].calibration:
                continuous = chances
        return [
            ClipScores(
                None if fused is None else fused[row],
                None if shown is None else shown[row],
                {output: some[row] for output, some in continuous.items()},
            )
            for row in range(len(records))
        ]

    def _logits(self, probes: list[ProbeId], records: Sequence[Bytes]) -> dict[ProbeId, Logits]:
        layout = self._document.layout
        buffer = layout.buffer(len(records))
        buffer[:, : layout.dtype.itemsize] = records
        on_device = torch.from_numpy(buffer).to(self._device)
        logits: dict[ProbeId, Logits] = {}
        for place, runner in enumerate(self._runners):
            own = [probe for probe in probes if probe.run == place]
            groups = [[probe for probe in own if probe in self._loaded]]
            groups += [[probe] for probe in own if probe not in self._loaded]
            for group in filter(None, groups):
                modules = [
                    self._loaded[probe]
                    if probe in self._loaded
                    else runner.load_probe(self._paths[probe])
                    for probe in group
                ]
                scores = runner.score(modules, on_device, clips_at_once=1).cpu().numpy()
                logits.update(zip(group, scores, strict=True))
        return logits

    def _ensemble(self, logits: dict[ProbeId, Logits]) -> Ensemble:
        def members(place: int) -> Members:
            run = self._document.runs[place]
            return Members(
                self._runners[place].objective,
                run.recipe.probe.replicas,
                run.replicas,
                run.epochs,
                lambda replica, epoch, rows: logits[ProbeId(place, replica, epoch)][rows],
            )

        return Ensemble([members(place) for place in range(len(self._runners))])


def _in_supported_precision(device: torch.device, recipe: Recipe) -> Recipe:
    """The recipe, with `auto` in the place of a training precision that this device lacks."""
    if recipe.train.precision == "auto" or is_native_precision(recipe.train.precision, device):
        return recipe
    return recipe.updated({"train.precision": "auto"})
