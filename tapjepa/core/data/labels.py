"""What a dataset's labels mean, and which of them a run scores.

A dataset annotates a verb and a noun, whose pair is the action; or one label, which is the action.
So there are three fields, or one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.arrays import Floats, Ints, Logits

FieldName = Literal["verb", "noun", "action"]
Labels = dict[FieldName, Ints]
"""One label for each action, by field."""

MAX_CLASSES = 10_000
PAIR_BASE = 100_000


def side_by_side[Name](sizes: Mapping[Name, int]) -> dict[Name, slice]:
    """The columns of each block, when blocks of these sizes follow one another."""
    edges = pairwise([0, *accumulate(sizes.values())])
    return {name: slice(start, stop) for name, (start, stop) in zip(sizes, edges, strict=True)}


def pair_codes(verbs: Ints, nouns: Ints) -> Ints:
    """One number for each verb-noun pair. Codes sort as the pairs do."""
    return verbs * PAIR_BASE + nouns


def split_codes(codes: Ints) -> tuple[Ints, Ints]:
    """The verbs and the nouns of pair codes."""
    return codes // PAIR_BASE, codes % PAIR_BASE


def with_actions(annotated: Labels) -> Labels:
    """The labels of every field, given the labels of the annotated fields."""
    if "verb" not in annotated:
        return annotated
    return annotated | {"action": pair_codes(annotated["verb"], annotated["noun"])}


@dataclass(frozen=True)
class LabelSpace:
    """The class names of a dataset's annotated fields. A label is a place in such a list."""

    names: dict[FieldName, list[str]]

    @property
    def has_pairs(self) -> bool:
        """Whether an action is a verb and a noun."""
        return "verb" in self.names

    @property
    def fields(self) -> tuple[FieldName, ...]:
        """The fields that are predicted."""
        return ("verb", "noun", "action") if self.has_pairs else ("action",)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of classes of each annotated field."""
        return tuple(map(len, self.names.values()))

    def name(self, field: FieldName, label: int) -> str:
        """A class as people call it."""
        if field in self.names:
            return self.names[field][label]
        verb, noun = divmod(label, PAIR_BASE)
        return f"{self.name('verb', verb)} {self.name('noun', noun)}"

    def translate(self, labels: Labels, other: LabelSpace) -> Labels:
        """Labels of any field, under the numbers that another space gives the same names."""
        if other == self:
            return labels
        numbers = {}
        for field, names in self.names.items():
            places = {name: number for number, name in enumerate(other.names[field])}
            numbers[field] = np.array([places[name] for name in names])
        translated = {f: numbers[f][some] for f, some in labels.items() if f in numbers}
        if self.has_pairs and "action" in labels:
            verbs, nouns = split_codes(labels["action"])
            translated["action"] = pair_codes(numbers["verb"][verbs], numbers["noun"][nouns])
        return translated

    def key(self, field: FieldName, label: int) -> str:
        """A class as the challenge file spells it."""
        if field in self.names:
            return str(label)
        verb, noun = divmod(label, PAIR_BASE)
        return f"{verb},{noun}"


@dataclass(frozen=True)
class Classes:
    """The columns of a run's scores, and how often training saw each.

    An annotated field has a column for every class. Pairs have one only if they are listed.
    """

    counts: dict[FieldName, Ints]
    pairs: list[tuple[int, int]]

    @classmethod
    def count(cls, space: LabelSpace, trained: Labels) -> Self:
        """The classes of a run that trains on these annotated labels."""
        counts = {
            field: np.bincount(trained[field], minlength=len(names))
            for field, names in space.names.items()
        }
        if not space.has_pairs:
            return cls(counts, [])
        codes, counts["action"] = np.unique(with_actions(trained)["action"], return_counts=True)
        return cls.with_pairs(counts, codes)

    @classmethod
    def with_pairs(cls, counts: dict[FieldName, Ints], codes: Ints) -> Self:
        """Classes whose actions are these sorted pair codes."""
        return cls(counts, [divmod(code, PAIR_BASE) for code in codes.tolist()])

    @classmethod
    def union(cls, several: Sequence[Classes]) -> Self:
        """Every class that any of several `Classes` has, with its largest count."""
        labels, counts = {}, {}
        for field in several[0].fields:
            known = np.concatenate([one.labels[field] for one in several])
            labels[field], index = np.unique(known, return_inverse=True)
            counts[field] = np.zeros(len(labels[field]), np.int64)
            np.maximum.at(
                counts[field], index, np.concatenate([one.counts[field] for one in several])
            )
        return cls.with_pairs(counts, labels["action"]) if several[0].pairs else cls(counts, [])

    def including(self, codes: Ints) -> Classes:
        """These classes, plus a column for each of these pairs. Unchanged if there are no pairs."""
        if not self.pairs:
            return self
        codes = np.unique(codes)
        more = self.with_pairs(self.counts | {"action": np.zeros_like(codes)}, codes)
        return self.union([self, more])

    @property
    def fields(self) -> tuple[FieldName, ...]:
        """The fields, in the order of their columns."""
        return tuple(self.counts)

    @cached_property
    def annotated(self) -> Classes:
        """These classes without the pairs."""
        if not self.pairs:
            return self
        return Classes({"verb": self.counts["verb"], "noun": self.counts["noun"]}, [])

    @cached_property
    def labels(self) -> Labels:
        """For each field, the sorted labels of its columns."""
        labels = {field: np.arange(len(counts)) for field, counts in self.counts.items()}
        if self.pairs:
            labels["action"] = pair_codes(*np.array(self.pairs).T)
        return labels

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of columns of each field."""
        return tuple(map(len, self.counts.values()))

    @cached_property
    def spans(self) -> dict[FieldName, slice]:
        """Each field's columns, in scores that hold the fields side by side."""
        return side_by_side(dict(zip(self.fields, self.sizes, strict=True)))

    def by_field[Number: np.generic](
        self, scores: NDArray[Number]
    ) -> dict[FieldName, NDArray[Number]]:
        """Views of scores [..., class], one for each field."""
        return {field: scores[..., span] for field, span in self.spans.items()}

    def prior(self, field: FieldName) -> Floats:
        """A field's training frequencies, with add-one smoothing."""
        smoothed = self.counts[field] + 1
        prior: Floats = (smoothed / smoothed.sum()).astype(np.float32)
        return prior

    @cached_property
    def priors(self) -> Floats:
        """The fields' priors side by side, as scores are."""
        return np.concatenate([self.prior(field) for field in self.fields])

    def or_priors(self, scores: Logits, unscored: Logits | None = None) -> Floats:
        """Scores [clip, class], with the priors for each action that has no clip.

        Such actions are the rows that are NaN in `unscored`, or else in the scores themselves.
        """
        marks = scores if unscored is None else unscored
        return np.where(np.isnan(marks[:, :1]), self.priors, scores)

    def columns(self, field: FieldName, labels: Ints) -> Ints:
        """Each label's column within its field, or -1 for a label that has none."""
        known = self.labels[field]
        columns = np.minimum(np.searchsorted(known, labels), len(known) - 1)
        return np.where(known[columns] == labels, columns, -1)

    def true_columns(self, labels: Mapping[FieldName, Ints]) -> Ints:
        """The columns [action, field] of labels that are all known, counted across the fields."""
        columns = [self.columns(f, labels[f]) + span.start for f, span in self.spans.items()]
        return np.stack(columns, axis=1)
