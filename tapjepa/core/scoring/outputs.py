"""What a probe puts out: named outputs, side by side in its logits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.arrays import Floats, Ints, Logits
from tapjepa.core.data.labels import Classes, FieldName, side_by_side
from tapjepa.core.data.moments import IDLE, UNKNOWN, WAIT_BINS, Moments
from tapjepa.core.recipe import Recipe
from tapjepa.core.scoring.objectives import softmax

Question = Literal["start", "seen", "now", "next", "wait"]
"""
start   Which action starts one gap after the clip? This is the paper's question.
seen    Which action does the clip show? History asks this where there is no `now`.
now     Which action is under way at the cut-off? The last class is none.
next    Which action starts first after the cut-off?
wait    Which action is under way, and in which bin is the time until that start? The two are asked
        together, as [class, bin], because each action ends in its own way.
"""
SEEN_WEIGHT = 0.25


class Output(NamedTuple):
    """One question about one field."""

    question: Question
    field: FieldName | None = None

    def __str__(self) -> str:
        return f"{self.question} {self.field}" if self.field else self.question

    @property
    def weight(self) -> float:
        """The factor on this output's loss."""
        return SEEN_WEIGHT if self.question == "seen" else 1.0


ByOutput = dict[Output, Floats]


@dataclass(frozen=True)
class Outputs:
    """The outputs of a run's probes. The `start` outputs come first, and the scan's follow."""

    recipe: Recipe
    classes: Classes

    @cached_property
    def sizes(self) -> dict[Output, int]:
        """The number of columns of each output, in their order."""
        classes = self.classes
        sizes = {Output("start", field): len(some) for field, some in classes.counts.items()}
        annotated = {field: len(some) for field, some in classes.annotated.counts.items()}
        if self.recipe.continuous.enabled:
            sizes |= {Output("now", field): size + 1 for field, size in annotated.items()}
            sizes |= {Output("next", field): size for field, size in annotated.items()}
            sizes |= {Output("wait", f): (n + 1) * (WAIT_BINS + 1) for f, n in annotated.items()}
        elif self.recipe.history.enabled:
            sizes |= {Output("seen", field): size for field, size in annotated.items()}
        return sizes

    @property
    def start_columns(self) -> slice:
        """The columns that are stored for an action's clip."""
        return slice(0, sum(self.classes.sizes))

    @property
    def scan_columns(self) -> slice:
        """The columns that are stored for a clip of the scan."""
        return slice(sum(self.classes.sizes), sum(self.sizes.values()))

    @cached_property
    def scan_spans(self) -> dict[Output, slice]:
        """Each of the scan's outputs, with its place among the scan's columns."""
        sizes = {output: size for output, size in self.sizes.items() if output.question != "start"}
        return side_by_side(sizes)

    def by_output[Number: np.generic](
        self, scanned: NDArray[Number]
    ) -> dict[Output, NDArray[Number]]:
        """Views of the scan's columns [..., column], one for each output."""
        return {output: scanned[..., span] for output, span in self.scan_spans.items()}

    def mean_probabilities(self, scanned: Logits) -> ByOutput:
        """Each output's probabilities, from the scan's logits [replica, ..., column]."""
        return {name: softmax(some).mean(axis=0) for name, some in self.by_output(scanned).items()}

    def scan_bias(self) -> Floats:
        """The logits at which the scan's columns start: the priors, where there are any."""
        bias = np.zeros(self.scan_columns.stop - self.scan_columns.start, np.float32)
        for (question, field), own in self.by_output(bias).items():
            if field and question in ("seen", "next"):
                own[:] = np.log(self.classes.prior(field))
        return bias

    def no_targets(self, clips: int) -> dict[Output, Ints]:
        """For each output, a column of targets that are yet to be filled."""
        return {output: np.full(clips, UNKNOWN) for output in self.sizes}

    def targets_at(self, moments: Moments) -> dict[Output, Ints]:
        """The true class of each output at some moments. The `start` outputs get UNKNOWN."""
        targets = self.no_targets(len(moments.now))
        bins = moments.wait_targets(self.recipe.horizon_ns)
        for field, labels in moments.actions.annotated.items():
            # A class that the run never met has no column.
            columns = self.classes.columns(field, labels)
            now = np.where(moments.now >= 0, columns[moments.now.clip(min=0)], UNKNOWN)
            none = self.sizes[Output("now", field)] - 1
            now = targets[Output("now", field)] = np.where(moments.now == IDLE, none, now)
            are_known = (now != UNKNOWN) & (bins != UNKNOWN)
            targets[Output("wait", field)] = np.where(
                are_known, now * (WAIT_BINS + 1) + bins, UNKNOWN
            )
            has_next = moments.next != UNKNOWN
            targets[Output("next", field)] = np.where(has_next, columns[moments.next], UNKNOWN)
        return targets
