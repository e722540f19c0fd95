"""Scoring the held-out and test actions, each exactly once on any number of processes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from tapjepa.core.data.classes import field_labels
from tapjepa.core.data.windows import EVALUATION, View
from tapjepa.core.errors import StoreError
from tapjepa.core.recipe import FIELDS, FieldName
from tapjepa.core.scoring.metrics import hits_of, mt5r, top_labels
from tapjepa.core.store.runs import Logits, Part, Run, probe_path
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.processes import Rank
from tapjepa.probe.model import Probe, blank_probe, load_probe
from tapjepa.probe.step import Engine
from tapjepa.probe.stream import TokenStream


def scored_views(run: Run, store: TokenStore) -> dict[Part, dict[int, View]]:
    """For each part, the stored evaluation views by their row in its scores."""
    validation = {view.row: view for view in store.stored_views("validation", EVALUATION)}
    held = enumerate(run.holdout_rows.tolist())
    views: dict[Part, dict[int, View]] = {
        "holdout": {index: validation[row] for index, row in held if row in validation}
    }
    if "test" in run.work.annotations.splits:
        views["test"] = {view.row: view for view in store.stored_views("test", EVALUATION)}
    return views


class Scorer:
    def __init__(
        self, run: Run, views: dict[Part, dict[int, View]], engine: Engine, stream: TokenStream
    ) -> None:
        self.run, self.views, self.engine, self.stream = run, views, engine, stream
        self.rank = Rank.in_job()

    def score(self, probes: Sequence[Probe], part: Part) -> Logits:
        """Logits [probe, action, class]. Only the first process has all the rows."""
        shape = (len(probes), len(self.run.actions(part)), sum(self.run.classes.sizes))
        mine = list(self.views[part])[self.rank.number :: self.rank.total]
        rows = mine if self.rank.number else range(shape[1])
        logits = np.full((shape[0], len(rows), shape[2]), np.nan, np.float16)
        places = range(len(mine)) if self.rank.number else mine
        size = self.stream.clips
        starts = range(0, len(mine), size)
        batches = ([self.views[part][row] for row in mine[at : at + size]] for at in starts)
        with progress(
            f"Scoring {part}", len(mine), "clip", show=not self.rank.number, brief=True
        ) as bar:
            for at, records in zip(starts, self.stream.batches(batches), strict=True):
                logits[:, places[at : at + size]] = self.engine.score(probes, records).cpu().numpy()
                bar.update(len(records))
        if self.rank.total > 1:
            for some in logits:
                self._gather(some, mine)
        return logits

    def _gather(self, logits: Logits, mine: list[int]) -> None:
        if self.rank.number:
            dist.gather_object((mine, logits))
            return
        shares: list[Any] = [None] * self.rank.total
        dist.gather_object(None, shares)
        for rows, share in shares[1:]:
            logits[rows] = share

    def all_finite(self, logits: Logits, part: Part) -> bool:
        return bool(np.isfinite(logits[list(self.views[part])]).all())

    def holdout_mt5r(self, logits: Logits) -> dict[FieldName, float]:
        classes, actions = self.run.classes, self.run.actions("holdout")
        top = top_labels(np.where(np.isnan(logits[:, :1]), classes.priors, logits), classes)
        hits, labels = hits_of(top, actions), field_labels(actions.verbs, actions.nouns)
        return {field: mt5r(hits[field], labels[field]) for field in FIELDS}

    def outdated(self, replicas: Sequence[int]) -> list[tuple[Part, int, list[int]]]:
        """The parts, kept epochs and replicas whose scores lack a clip that is now stored."""
        stale = []
        for part in self.views:
            for epoch in self.run.kept_epochs:
                if some := [r for r in replicas if not self._is_current(r, epoch, part)]:
                    stale.append((part, epoch, some))
        return stale

    def _is_current(self, replica: int, epoch: int, part: Part) -> bool:
        try:
            logits = self.run.scores(replica, epoch, part)
        except StoreError:
            return False
        return not np.isnan(logits[list(self.views[part]), 0]).any()

    def score_again(self, stale: list[tuple[Part, int, list[int]]]) -> None:
        run, width = self.run, self.engine.stored.width
        if self.rank.number == 0:
            say("Scoring new clips with the kept probes.")
        with progress("Scoring", len(stale), "epoch", show=self.rank.number == 0) as bar:
            for part, epoch, replicas in stale:
                probes = [
                    load_probe(
                        blank_probe(run.recipe.probe, width, run.classes, self.engine.device),
                        probe_path(run.folder, replica, epoch),
                    )
                    for replica in replicas
                ]
                for replica, logits in zip(replicas, self.score(probes, part), strict=True):
                    if self.rank.number == 0:
                        run.write_scores(replica, epoch, part, logits)
                bar.update()
