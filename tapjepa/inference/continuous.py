"""The continuous part of one video's predictions: now, next, the wait, and alerts."""

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.errors import TapJepaError
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.scoring.outputs import ByOutput, Outputs
from tapjepa.core.system.console import say
from tapjepa.fuse.continuous.alerts import USUAL_FALSE_ALARMS, Alarm, threshold_for
from tapjepa.fuse.continuous.outlook import EvidenceGatherer, Outlook
from tapjepa.inference.answers import ContinuousPrediction, Guess, Prediction, Wait
from tapjepa.inference.export.saved_model import SavedModel

NONE = "none"
ONLY_WHICH = (
    'This model answers "if an action starts now, which?", also when none is about to. To learn '
    "whether and when, train one with continuous.enabled=true."
)


class ContinuousSession:
    """The continuous state of one video, whose clips come in the order of their cut-offs."""

    def __init__(self, saved: SavedModel, false_alarms: float, step_ns: int | None) -> None:
        run = saved.document.continuous_run
        assert run
        assert run.calibration
        self._space, self._weights = saved.document.space, run.calibration.weights
        self._outputs = Outputs(run.recipe, run.classes)
        self._gatherer = EvidenceGatherer(self._outputs, saved.routines)
        threshold = threshold_for(run.calibration.false_alarms, false_alarms, run.recipe, step_ns)
        self._alarm = Alarm(np.array([threshold]), run.recipe.soon_ns)

    def observe(self, cutoff_ns: int, seen: ByOutput) -> None:
        """Take in a clip of the scan that no prediction is asked for."""
        self._gatherer.evidence(cutoff_ns, seen)

    def completed(self, plain: Prediction, cutoff_ns: int, seen: ByOutput, top: int) -> Prediction:
        """A prediction with its continuous attributes."""
        evidence = {name: e[None] for name, e in self._gatherer.evidence(cutoff_ns, seen).items()}
        outlook = Outlook(self._outputs, evidence, self._weights)
        starts_soon = float(outlook.starts_soon()[0])
        return ContinuousPrediction(
            **vars(plain),
            now=self._guesses(outlook.actions("now"), top),
            next=self._guesses(outlook.actions("next"), top),
            seconds_to_next=Wait(*outlook.wait_seconds([0.1, 0.5, 0.9])[0].tolist()),
            starts_soon=starts_soon,
            alert=bool(self._alarm.fires(cutoff_ns, starts_soon)[0]),
        )

    def _guesses(self, chances: Floats, top: int) -> list[Guess]:
        labels, guesses = self._outputs.classes.labels["action"], []
        for column in top_columns(chances, top)[0]:
            name, key, chance = NONE, NONE, float(chances[0, column])
            if column < len(labels):
                label = int(labels[column])
                name, key = self._space.name("action", label), self._space.key("action", label)
            guesses.append(Guess(name, key, chance, chance))
        return guesses


def continuous_session(
    saved: SavedModel, false_alarms: float | None, step_ns: int | None
) -> ContinuousSession | None:
    """The continuous state for predictions that are `step_ns` apart; None for other models.

    If a model that is not continuous is run at regular times, the user is told what it cannot do.
    """
    if saved.document.continuous_run:
        return ContinuousSession(
            saved, USUAL_FALSE_ALARMS if false_alarms is None else false_alarms, step_ns
        )
    if false_alarms is not None:
        raise TapJepaError(f"There are no alerts to set false alarms for. {ONLY_WHICH}")
    if step_ns:
        say(ONLY_WHICH)
    return None
