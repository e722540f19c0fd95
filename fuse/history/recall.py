"""Remembering what was recognised in the last minutes of a video."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tapjepa.core.arrays import Floats, Ints
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes, FieldName, LabelSpace, split_codes
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.scoring.outputs import ByOutput, Output

HALF_LIVES_NS = np.array([4, 16, 64, 256]) * SECOND_NS
BLOCK_ROWS = 64
SHOWN_HALF_LIFE, SHOWN_CLASSES = 1, 3


def recognised(chances: ByOutput, classes: Classes) -> Floats:
    """The probability [clip, annotated class] that each class is shown, from a scan's outputs.

    Classes that the recogniser lacks get nothing, and neither does `none`.
    """
    found = np.zeros((len(next(iter(chances.values()))), sum(classes.annotated.sizes)), np.float32)
    for field, columns in classes.annotated.by_field(found).items():
        if (some := chances.get(Output("seen", field))) is None:
            some = chances[Output("now", field)][:, :-1]
        columns[:, : some.shape[1]] = some
    return found


def remembered_names(
    recalled: Floats, classes: Classes, space: LabelSpace
) -> dict[FieldName, dict[str, float]]:
    """For each annotated field, the classes most seen of late, with their shares."""
    names = {}
    for field, span in classes.annotated.spans.items():
        seen = recalled[SHOWN_HALF_LIFE, span]
        best = [
            label for label in top_columns(seen[None], SHOWN_CLASSES)[0].tolist() if seen[label]
        ]
        if best:
            names[field] = {space.name(field, label): float(seen[label]) for label in best}
    return names


def describe_remembered(names: Mapping[FieldName, Mapping[str, float]]) -> str:
    """The result of `remembered_names` as one line of text."""
    fields = ((f"{name} {part:.0%}" for name, part in some.items()) for some in names.values())
    return "; ".join(map(", ".join, fields))


class Memory:
    """Running means of what was recognised in a video so far, one for each half-life.

    It takes the same room however long the video is.
    """

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._parts = split_codes(classes.labels["action"]) if classes.pairs else None
        self._sums = np.zeros((len(HALF_LIVES_NS), sum(classes.sizes)), np.float32)
        self._weights = np.zeros((len(HALF_LIVES_NS), 1), np.float32)
        self._latest_ns = 0

    def observe(self, cutoff_ns: int, probabilities: Floats) -> None:
        """Take in the annotated fields' probabilities for the scan clip that ends at this time."""
        if self._parts:
            verbs, nouns = self._classes.annotated.by_field(probabilities).values()
            pairs = verbs[self._parts[0]] * nouns[self._parts[1]]
            probabilities = np.concatenate([probabilities, pairs])
        fading = (0.5 ** ((cutoff_ns - self._latest_ns) / HALF_LIVES_NS[:, None])).astype("f4")
        self._sums *= fading
        self._sums += probabilities
        self._weights = self._weights * fading + 1
        self._latest_ns = cutoff_ns

    def recall(self) -> Floats:
        """The means [half-life, class], in the scores' columns. All zero before any observation."""
        return np.asarray(self._sums / self._weights.clip(min=1))


@dataclass(frozen=True)
class Scan:
    """What was recognised at each point of the scan of some videos."""

    classes: Classes
    points: Actions
    cutoffs_ns: Ints
    probabilities: Floats
    """[point, annotated class]. A point that has no clip is NaN."""

    def recollections(self, actions: Actions, gap_ns: int) -> Iterator[tuple[Ints, Floats]]:
        """Yield blocks of one video's rows, with what each row recalls [row, half-life, class].

        An action remembers only the scan clips that end at or before its own cut-off.
        """
        points_of, none = self.points.rows_by_video(), np.zeros(0, np.int64)
        for video, rows in actions.rows_by_video().items():
            points = points_of.get(video, none)
            points = points[~np.isnan(self.probabilities[points, 0])]
            rows = rows[np.argsort(actions.start_ns[rows], kind="stable")]
            cutoffs = actions.start_ns[rows] - gap_ns
            known = np.searchsorted(self.cutoffs_ns[points], cutoffs, side="right")
            memory, seen = Memory(self.classes), 0
            for start in range(0, len(rows), BLOCK_ROWS):
                recalled = []
                for count in known[start : start + BLOCK_ROWS]:
                    for point in points[seen:count]:
                        memory.observe(int(self.cutoffs_ns[point]), self.probabilities[point])
                    recalled.append(memory.recall())
                    seen = count
                yield rows[start : start + BLOCK_ROWS], np.stack(recalled)
