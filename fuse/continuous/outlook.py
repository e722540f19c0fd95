"""From what the probes make of a clip, and from the past, to calibrated probabilities."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tapjepa.core.arrays import Floats, Ints, Mask
from tapjepa.core.data.labels import FieldName, split_codes
from tapjepa.core.data.moments import UNKNOWN, WAIT_BINS
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.scoring.objectives import softmax
from tapjepa.core.scoring.outputs import ByOutput, Output, Outputs
from tapjepa.fuse.continuous.routine import Probabilities, Routines, Tracker
from tapjepa.fuse.tuning.likelihood import Contests

FLOOR = 1e-6
"""No evidence rules a class out altogether."""
RIDGE = 3.0
WAIT = Output("wait")
"""The wait alone, whatever is under way. No probe has this output, and it is put together here."""
SOONER = np.exp(np.linspace(1, 0, WAIT_BINS + 1, dtype=np.float32))
"""Evidence that is the same at every moment. Its weight makes all the waits shorter or longer."""

Weights = dict[str, list[float]]
"""For each output, by its name, the weight of each kind of evidence."""


def usual_probabilities(routines: Routines) -> ByOutput:
    """The probabilities that a probe would give if it saw nothing."""
    usual: ByOutput = {}
    for field, routine in routines.items():
        usual |= zip(_outputs_of(field), map(np.ravel, routine.usual), strict=True)
    return usual


def _outputs_of(field: FieldName) -> tuple[Output, Output, Output]:
    return Output("now", field), Output("next", field), Output("wait", field)


class EvidenceGatherer:
    """Gathers the evidence about each moment of one video, in the order of time."""

    def __init__(self, outputs: Outputs, routines: Routines) -> None:
        recipe = outputs.recipe
        assert recipe.scan
        self._stride_ns, self._routines = recipe.scan.number, routines
        overlap = recipe.window.span_ns / self._stride_ns
        self._trackers = {f: Tracker(r, recipe.horizon_ns, overlap) for f, r in routines.items()}

    def evidence(self, cutoff_ns: int, seen: ByOutput) -> ByOutput:
        """For `now`, `next` and the wait: log probabilities [class, kind of evidence].

        The kinds are the clip's own, the usual ones and the tracker's. `now` also has what the
        clip's wait implies, and the wait has those three kinds from each field, and then `SOONER`.
        With nothing to fit weights on, only the first kind counts.
        """
        is_on_grid = cutoff_ns > 0 and cutoff_ns % self._stride_ns == 0
        kinds: dict[Output, list[Floats]] = {WAIT: []}
        for field, tracker in self._trackers.items():
            now, following, wait = (seen[output] + FLOOR for output in _outputs_of(field))
            own = Probabilities(now, following, wait.reshape(len(now), -1))
            tracked = tracker.look(cutoff_ns, own.wait, is_on_grid)
            sources = own, self._routines[field].usual, tracked
            kinds[Output("now", field)] = [*(some.now for some in sources), own.wait.sum(axis=1)]
            kinds[Output("next", field)] = [some.next for some in sources]
            kinds[WAIT] += [some.wait.sum(axis=0) for some in sources]
        kinds[WAIT].append(SOONER)
        return {output: np.log(np.stack(some, axis=-1) + FLOOR) for output, some in kinds.items()}


def fit_weights(evidence: ByOutput, targets: Mapping[Output, Ints], rows: Mask) -> Weights:
    """The weights under which these rows' targets are likeliest."""
    weights = {}
    for output, some in evidence.items():
        usable = np.flatnonzero(rows & (targets[output] != UNKNOWN))
        _, classes, kinds = some.shape
        true_first = (targets[output][usable, None] + np.arange(classes)) % classes
        ordered, every = some[usable[:, None], true_first], np.ones(len(usable), bool)
        contests = Contests(ordered - ordered[:, :1], np.zeros(true_first.shape, "f4"), every)
        weights[str(output)] = contests.fit(every, RIDGE * np.eye(kinds)).tolist()
    return weights


@dataclass(frozen=True)
class Outlook:
    """The calibrated probabilities of some moments."""

    outputs: Outputs
    evidence: ByOutput
    """[moment, class, kind]"""
    weights: Weights

    def actions(self, question: Literal["now", "next"]) -> Floats:
        """[moment, action], in the columns of the run's actions. `now` has one more, for none."""
        classes = self.outputs.classes
        if not classes.pairs:
            return self._probabilities(Output(question, "action"))
        verbs, nouns = (self._probabilities(Output(question, field)) for field in ("verb", "noun"))
        verb, noun = split_codes(classes.labels["action"])
        affinity = (
            classes.prior("action") / classes.prior("verb")[verb] / classes.prior("noun")[noun]
        )
        pairs = verbs[:, verb] * nouns[:, noun] * affinity
        pairs /= pairs.sum(axis=1, keepdims=True).clip(min=1e-30)
        if question == "next":
            return np.asarray(pairs)
        idle = (verbs[:, -1:] + nouns[:, -1:]) / 2
        return np.hstack([pairs * (1 - idle), idle])

    def starts_soon(self) -> Floats:
        """The probability that some action starts within two gaps."""
        recipe = self.outputs.recipe
        bins_within = recipe.soon_ns * WAIT_BINS / recipe.horizon_ns
        shares = (bins_within - np.arange(WAIT_BINS + 1)).clip(0, 1).astype(np.float32)
        return np.asarray((self._probabilities(WAIT) @ shares).clip(0, 1))

    def wait_seconds(self, quantiles: Sequence[float]) -> Floats:
        """[moment, quantile], clipped at the horizon. Waits are spread evenly within a bin."""
        recipe, probabilities = self.outputs.recipe, self._probabilities(WAIT)[:, None, :WAIT_BINS]
        before = probabilities.cumsum(axis=-1) - probabilities
        filled = (np.array(quantiles)[:, None] - before) / probabilities.clip(min=1e-30)
        seconds = filled.clip(0, 1).mean(axis=-1) * recipe.horizon_ns / SECOND_NS
        return np.asarray(seconds.clip(max=recipe.continuous.horizon), np.float32)

    def _probabilities(self, output: Output) -> Floats:
        return softmax(self.evidence[output] @ np.array(self.weights[str(output)], np.float32))
