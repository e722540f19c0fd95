"""Confusion matrices: which classes a model mistakes for which others."""

from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.labels import FieldName, LabelSpace
from tapjepa.fuse.results import Results

MOST_CLASSES = 20


class Confusion(NamedTuple):
    """One field's actions, counted by their true class and their likeliest guess."""

    classes: list[str]
    """The names of the classes that are shown, the most frequent first."""
    counts: Ints
    """[true, guessed]. If some classes are not shown, a last row and column hold them all."""

    @property
    def names(self) -> list[str]:
        """The name of each row, and so of each column."""
        if len(self.counts) == len(self.classes):
            return self.classes
        rest = "other"
        while rest in self.classes:
            rest = f"({rest})"
        return [*self.classes, rest]


def confusions(
    results: Results, space: LabelSpace, most: int = MOST_CLASSES
) -> dict[FieldName, Confusion]:
    """Each field's matrix, by the top-1 of the plain ranking. It names at most `most` classes."""
    matrices = {}
    for field, true in results.actions.labels.items():
        labels, index = np.unique(np.r_[true, results.plain[field][:, 0]], return_inverse=True)
        rows, columns = index.reshape(2, -1)
        order = np.argsort(-np.bincount(rows, minlength=len(labels)), kind="stable")
        places = np.argsort(order).clip(max=most)
        counts = np.zeros((min(len(labels), most + 1),) * 2, np.int64)
        np.add.at(counts, (places[rows], places[columns]), 1)
        shown = [space.name(field, label) for label in labels[order[:most]].tolist()]
        matrices[field] = Confusion(shown, counts)
    return matrices
