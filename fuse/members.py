"""Opening the stored scores of runs, for fusion."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple, Protocol, Self

import numpy as np

from tapjepa.core.arrays import Ints, Logits
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes
from tapjepa.core.errors import StoreError, TapJepaError
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.objectives import objective_for
from tapjepa.core.scoring.outputs import ByOutput
from tapjepa.core.store import lineage
from tapjepa.core.store.lineage import Facts, judge_overlap
from tapjepa.core.store.replicas import scores_name
from tapjepa.core.store.runs import HOLDOUT, Part, Run
from tapjepa.fuse.balance import untuned_shift
from tapjepa.fuse.blocks import in_blocks, in_threads
from tapjepa.fuse.ensemble import Members
from tapjepa.fuse.history.recall import Scan, recognised


class Scores(Protocol):
    """The logits of one replica and epoch."""

    def read(self, rows: Ints) -> Logits:
        """The logits [row, class] of some rows."""


class Selection(NamedTuple):
    """The replicas and epochs of a run that are fused."""

    run: Run
    replicas: Sequence[int]
    epochs: Sequence[int]
    scores: Callable[[int, int, Part], Scores]
    """Gives the scores of a replica, an epoch and a part."""
    is_final: bool = True
    """False for a look at a run that is still training."""

    @classmethod
    def of(cls, run: Run, settings: FusionSettings) -> Self:
        """The replicas and epochs that the settings ask for, of a finished run."""
        return cls(run, run.converged_replicas(), run.epochs_under(settings), run.scores)

    @classmethod
    def so_far(cls, run: Run) -> Self:
        """The latest epoch that has scores, and the replicas that have reached it."""
        going = set(run.replica_numbers) - set(run.replicas_that_are("diverged"))
        for epoch in range(run.recipe.train.epoch_count, 0, -1):
            name = scores_name(epoch, str(HOLDOUT))
            if reached := sorted(n for n in going if name in run.replicas[n].ledger.checksums):
                return cls(run, reached, [epoch], run.scores, is_final=False)
        raise StoreError(f"No replica of run {run.name} has finished an epoch without diverging.")

    @property
    def can_recognise(self) -> bool:
        """Whether the run has scored a scan for history, which happens once training is over."""
        return self.is_final and self.run.recipe.history.enabled

    @property
    def is_continuous(self) -> bool:
        """Whether the run has scored every moment, which happens once training is over."""
        return self.is_final and self.run.recipe.continuous.enabled


def members_of(selection: Selection, part: Part, rows: Ints) -> Members:
    """A selection's stored logits for these rows of a part. Each file is checked first."""
    run, replicas, epochs, scores, _ = selection
    files: dict[tuple[int, int], Scores] = {}

    def check(member: tuple[int, int]) -> None:
        files[member] = scores(*member, part)

    first, *others = product(replicas, epochs)
    check(first)
    in_threads(check, others)

    def logits(replica: int, epoch: int, some: Ints) -> Logits:
        return files[replica, epoch].read(rows[some])

    objective = objective_for(run.recipe.train.loss, run.classes)
    return Members(objective, run.recipe.probe.replicas, replicas, epochs, logits)


def without_balance(members: Members) -> Members:
    """Undo the balance of scores that came balanced, so that fusion does not apply it twice."""
    shift = untuned_shift(members.classes)
    return replace(members, logits=lambda *which: members.logits(*which) - shift)


def scanned_probabilities(selection: Selection, part: Part) -> tuple[Actions, ByOutput]:
    """The points of a part's scan, and their probabilities under the last epoch's probes.

    The probabilities are the mean over the replicas.
    """
    run = selection.run
    assert run.recipe.scan
    scanned = Part(part.rows, run.recipe.scan)
    files = [selection.scores(n, run.recipe.train.epoch_count, scanned) for n in selection.replicas]
    points, columns = run.table(scanned), run.outputs.scan_columns
    found = np.empty((len(points), columns.stop - columns.start), np.float32)

    def convert(block: slice) -> None:
        logits = np.stack([file.read(np.arange(len(points))[block]) for file in files])
        found[block] = np.hstack(list(run.outputs.mean_probabilities(logits).values()))

    in_blocks(convert, len(points), len(files) * found.shape[1])
    return points, run.outputs.by_output(found)


def scan_of(selection: Selection, part: Part, classes: Classes) -> Scan:
    """What the last epoch's probes recognised in the videos of a part."""
    points, chances = scanned_probabilities(selection, part)
    cutoffs_ns = points.start_ns - selection.run.recipe.window.gap_ns
    return Scan(classes, points, cutoffs_ns, recognised(chances, classes))


def require_same_dataset(runs: Sequence[Run], fused: bool) -> None:
    """Refuse runs that are not of one dataset.

    Runs must mean the same by each action. Runs that are to be fused must also number their classes
    alike. So must runs of different work folders, because nothing else shows them to be of one
    dataset.
    """
    first = runs[0]
    if len({run.folder.resolve() for run in runs}) < len(runs):
        raise TapJepaError("A run is named twice. To weigh it more, set fusion.replica_weights.")
    for run in runs[1:]:
        if fused or run.work.home != first.work.home:
            judge_overlap(_meaning(first, run, fused), _meaning(run, first, fused)).require_current(
                f"{first.folder} and {run.folder} are not of one dataset",
                "Only runs with the same test actions, labels and class numbers go together.",
            )


def require_first_gap_kept(runs: Sequence[Run]) -> None:
    """Refuse a run with a shorter gap than the first run's, which is the fusion's gap."""
    first, latest = runs[0], min(runs, key=lambda run: run.recipe.clip.gap)
    if latest.recipe.clip.gap < first.recipe.clip.gap:
        raise TapJepaError(
            f"{latest.folder} has a gap of {latest.recipe.clip.gap:g} s, so a fusion with it does "
            f"not anticipate by the {first.recipe.clip.gap:g} s of {first.folder}. Leave it out, "
            "or name it first to make a fusion at its shorter gap."
        )


def _meaning(run: Run, other: Run, fused: bool) -> Facts:
    """What a run's rows and columns stand for, as far as they overlap another run's."""
    ours, theirs = run.annotations, other.annotations
    if not fused and (run.recipe.train.splits_anew or other.recipe.train.splits_anew):
        # Such a run has splits and class numbers of its own.
        ours, theirs = run.work.annotations, other.work.annotations
    facts: Facts = {"the fields": ", ".join(ours.space.fields)}
    facts |= lineage.action_facts("test", ours.split("test"))
    for field, names in ours.space.names.items():
        shared = names[: len(theirs.space.names.get(field, []))]
        facts[f"the names of the {field} classes"] = lineage.digest(*shared)
    for split in ("train", "validation") if run.work.home != other.work.home else ():
        actions = ours.split(split)
        in_both = actions.rows_among(set(theirs.split(split).row_keys))
        facts |= lineage.label_facts(split, actions.take(in_both))
    return facts
