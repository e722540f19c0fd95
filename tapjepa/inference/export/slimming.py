"""A cheaper model from the same runs: fewer replicas, and one averaged probe for each."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tapjepa.core.arrays import Ints, Logits
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.scoring.metrics import leading_metric
from tapjepa.core.store.runs import Part
from tapjepa.core.system.console import format_table, say
from tapjepa.fuse.figures.summary import BASELINE, MODEL, Summary
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection
from tapjepa.fuse.results import METRIC_NAMES
from tapjepa.inference.export.saved_model import ProbeId, shared_header


class _InMemory(NamedTuple):
    logits: Logits

    def read(self, rows: Ints) -> Logits:
        return self.logits[rows]


class Slimmer:
    """Makes the slimmer `fusion`, whose numbers are fitted anew. Averages go into `scratch`."""

    def __init__(
        self,
        full: Fusion,
        average: bool,
        replicas: Sequence[int] | None,
        device: str,
        scratch: Path,
    ) -> None:
        shared_header(full)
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
        """Average each replica, and score with it whatever fusion is fitted on."""
        # A plain export does without torch.
        from tapjepa.core.nn.devices import choose_device, describe_device
        from tapjepa.probe.models.build_and_run import average_probes
        from tapjepa.probe.training.scoring import Scorer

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
                scores[number, part] = _InMemory(scorer.score([probe], part, ())[0])

        def scores_of(replica: int, _: int, part: Part) -> _InMemory:
            return scores[replica, part]

        return selection._replace(epochs=[last], scores=scores_of)

    def cost(self, slim: Summary) -> str:
        """A table of the two models' held-out figures, and their paired differences."""
        counts = [
            sum(len(s.replicas) * len(s.epochs) for s in f.selections)
            for f in (self.fusion, self._full)
        ]
        title, actions = (
            f"This model has {counts[0]} of the {counts[1]} probes.",
            self.fusion.held_out,
        )
        if not len(actions):
            return f"{title} No video was held out, so what that costs is not known."
        full = Summary(self._full).results
        columns = {
            "all probes": full.figures(),
            MODEL: slim.results.figures(),
            "change": slim.results.figures(minus=full),
        }
        if leading_metric(self.fusion.space) == "top1":
            columns = {BASELINE: slim.baseline.figures()} | columns
        rows: list[list[object]] = [["Held out", *columns]]
        for field, metric in product(columns[MODEL], METRIC_NAMES):
            figures = (column[field][metric] for column in columns.values())
            rows.append([f"{field} {METRIC_NAMES[metric]}", *figures])
        return f"{title}\n{format_table(rows)}"
