"""Writing fused runs as one folder that needs no work folder, whole or with fewer probes."""

import io
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Ints, Logits
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.scoring.metrics import leading_metric
from tapjepa.core.store.runs import Part
from tapjepa.core.system.console import format_table, say
from tapjepa.core.system.files import checksum, file_checksum, replacing
from tapjepa.fuse.continuous.routine import routines_bytes
from tapjepa.fuse.figures.summary import BASELINE, MODEL, Summary
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection
from tapjepa.fuse.results import METRIC_NAMES
from tapjepa.inference.export.card import CARD_NAME, model_card
from tapjepa.inference.export.saved_model import (
    HISTORY_NAME,
    ROUTINES_NAME,
    ProbeId,
    SavedModel,
    shared_header,
)

# A plain export does without torch.
lazy from tapjepa.core.nn.devices import choose_device, describe_device
lazy from tapjepa.probe.models.build_and_run import average_probes
lazy from tapjepa.probe.training.scoring import Scorer


def export(
    fusion: Fusion, out: Path, average: bool, replicas: Sequence[int] | None, device: str
) -> str | None:
    """Write a fusion as a model.

    With `average` or `replicas` the model has fewer probes, and a table of what that costs on the
    hold-out is returned.
    """
    if (out / "run.json").exists():
        raise TapJepaError(f"{out} is a run's folder. Give a new --out.")
    if not average and replicas is None:
        model = SavedModel.of(fusion)
        write_model(model, model_card(model.document, Summary(fusion), None), out)
        return None
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".averaged-", dir=out.absolute().parent) as scratch:
        slim = Slimmer(fusion, average, replicas, device, Path(scratch))
        model, summary = SavedModel.of(slim.fusion), Summary(slim.fusion)
        if average:
            model = replace(model, probe_path=slim.averaged_probe)
        cost = slim.cost(summary)
        write_model(model, model_card(model.document, summary, cost), out)
    return cost


def write_model(model: SavedModel, card: str, out: Path) -> None:
    """Write a model's files, without replacing any file that has other content.

    model.json comes last, so a folder that has it is whole.
    """
    contents: dict[str, Path | bytes] = {p.file_name: model.probe_path(p) for p in model.probes()}
    if model.history:
        np.save(lifts := io.BytesIO(), model.history.log_lifts)
        contents[HISTORY_NAME] = lifts.getvalue()
    if model.routines:
        contents[ROUTINES_NAME] = routines_bytes(model.routines)
    contents[CARD_NAME] = card.encode()
    checksums = {
        name: file_checksum(content) if isinstance(content, Path) else checksum(content)
        for name, content in contents.items()
    }
    document = model.document.model_copy(update={"checksums": checksums})
    description = out / "model.json"
    if description.exists():
        # The same model may be written again, which mends any file that was damaged.
        if description.read_bytes() != document.to_bytes():
            raise TapJepaError(f"{out} holds another model. Give a new --out, or delete it first.")
    elif taken := [name for name in contents if _differs(out / name, checksums[name])]:
        raise TapJepaError(f"{out} already has another {first_few(taken)}. Give a new --out.")
    for name, content in contents.items():
        with (
            content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as original,
            replacing(out / name) as copy,
        ):
            shutil.copyfileobj(original, copy)
    document.write(description)


def _differs(path: Path, expected_checksum: int) -> bool:
    return path.exists() and file_checksum(path) != expected_checksum


def _probe_count(fusion: Fusion) -> int:
    return sum(len(selection.replicas) * len(selection.epochs) for selection in fusion.selections)


class _ScoresInMemory(NamedTuple):
    logits: Logits

    def read(self, rows: Ints) -> Logits:
        return self.logits[rows]


class Slimmer:
    """A `fusion` of fewer or averaged probes, fitted anew. Averaged probes go into `scratch`."""

    def __init__(
        self,
        full: Fusion,
        average: bool,
        replicas: Sequence[int] | None,
        device: str,
        scratch: Path,
    ) -> None:
        shared_header(full)  # Runs that cannot form one model are refused before any scoring.
        self._full, self._scratch, selections = full, scratch, []
        for place, selection in enumerate(full.selections):
            kept = [n for n in selection.replicas if replicas is None or n in replicas]
            if not kept:
                raise TapJepaError(
                    f"Run {selection.run.name} has none of those replicas to export, only "
                    f"{first_few(selection.replicas, most=8)}."
                )
            selection = selection._replace(replicas=kept)
            selections.append(self._averaged(place, selection, device) if average else selection)
        settings = full.settings.model_copy(update={"epoch_weights": {}} if average else {})
        self.fusion = Fusion(full.runs, settings, selections)

    def averaged_probe(self, probe: ProbeId) -> Path:
        """The file of a replica's average."""
        return self._scratch / probe.file_name

    def _averaged(self, place: int, selection: Selection, device: str) -> Selection:
        """Average each replica over its epochs, and score the parts that fusion is fitted on."""
        run, last = selection.run, selection.epochs[-1]
        if not run.store:
            raise TapJepaError(
                f"--average scores its probes on the held-out clips, and {run.work.home} has no "
                "tokens. Export without it, or run `tapjepa extract` again."
            )
        scorer = Scorer.alone(run, choose_device(device))
        runner, scores = scorer.runner, {}
        say(f"Scoring the averages on {describe_device(runner.device)} in {runner.precision}.")
        parts = [
            part for part in scorer.clips if part.rows == "holdout" and part.view.kind != "gap"
        ]
        for number in selection.replicas:
            path = self.averaged_probe(ProbeId(place, number, last))
            average_probes([run.replicas[number].checked_probe(e) for e in selection.epochs], path)
            probe = runner.load_probe(path)
            for part in parts:
                scores[number, part] = _ScoresInMemory(scorer.score([probe], part, ())[0])

        def scores_of(replica: int, _: int, part: Part) -> _ScoresInMemory:
            return scores[replica, part]

        return selection._replace(epochs=[last], scores=scores_of)

    def cost(self, summary: Summary) -> str:
        """A table of the two models' held-out figures, and their paired differences."""
        actions = self.fusion.held_out
        title = (
            f"This model has {_probe_count(self.fusion)} of the {_probe_count(self._full)} probes."
        )
        if not len(actions):
            return f"{title} No video was held out, so what that costs is not known."
        full = Summary(self._full).results
        columns = {
            "all probes": full.figures(),
            MODEL: summary.results.figures(),
            "change": summary.results.figures(minus=full),
        }
        if leading_metric(self.fusion.space) == "top1":
            columns = {BASELINE: summary.baseline.figures()} | columns
        rows: list[list[object]] = [["Held out", *columns]]
        for field, metric in product(columns[MODEL], METRIC_NAMES):
            figures = (column[field][metric] for column in columns.values())
            rows.append([f"{field} {METRIC_NAMES[metric]}", *figures])
        return f"{title}\n{format_table(rows)}"
