"""A model's probes, kept on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from tapjepa.core.arrays import Bytes, Floats, Logits
from tapjepa.core.data.labels import Classes
from tapjepa.core.nn.devices import suits
from tapjepa.core.recipe import Recipe
from tapjepa.core.system.console import say
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.memory import recognised
from tapjepa.inference.saved import ProbeId, SavedModel
from tapjepa.probe.cost import ProbeShape
from tapjepa.probe.runner import ProbeRunner

MOST_MEMORY_FOR_PROBES = 0.6
PARAMETER_BYTES = 4


class ResidentProbes:
    """Scores records with every probe of a model. Those that do not fit are loaded as needed."""

    def __init__(self, saved: SavedModel, device: torch.device) -> None:
        self._document = document = saved.document
        self._runners = [
            ProbeRunner(
                ProbeShape(_for(device, run.recipe), document.layout, run.classes),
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

    def fused(self, records: Sequence[Bytes]) -> Floats:
        """Both stages of fusion give scores [clip, class]."""
        ensemble = self._ensemble(self._logits(list(self._paths), records))
        return ensemble.fuse(
            np.arange(len(records)), ensemble.mixtures(self._document.recipe.fusion)
        )

    def recognised(self, records: Sequence[Bytes]) -> Floats:
        """The probabilities [clip, annotated class] of what is under way in some scan clips."""
        place, run = next((n, run) for n, run in enumerate(self._document.runs) if run.recognises)
        probes = [ProbeId(place, replica, run.epochs[-1]) for replica in run.replicas]
        logits = np.stack(list(self._logits(probes, records).values()))
        return recognised(logits[..., sum(run.classes.sizes) :], run.classes, self.classes)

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


def _for(device: torch.device, recipe: Recipe) -> Recipe:
    """A model may have been trained in a precision that this device lacks."""
    if recipe.train.precision == "auto" or suits(recipe.train.precision, device):
        return recipe
    return recipe.updated({"train.precision": "auto"})
