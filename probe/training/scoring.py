"""Scoring the held-out and test clips, each exactly once on any number of processes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from tapjepa.core.arrays import Logits
from tapjepa.core.data.labels import FieldName
from tapjepa.core.data.windows import ClipId
from tapjepa.core.scoring.metrics import class_mean, hits_of, top_labels
from tapjepa.core.store.lineage import Standing
from tapjepa.core.store.replicas import ReplicaFolder
from tapjepa.core.store.runs import HOLDOUT, Part, Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.console import progress
from tapjepa.core.system.job_messages import JobMessages
from tapjepa.core.system.processes import Rank
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.teams import ALONE, Pacer, Team
from tapjepa.probe.training.token_stream import TokenStream

ScoredClips = dict[Part, list[ClipId]]


def scored_clips(run: Run, store: TokenStore) -> ScoredClips:
    """The clips of each part that a run scores, with any extra gap that is fully stored."""
    clips = {part: run.clips_of(part, store) for part in run.parts}
    for view in sorted({view for _, view in store.arrays() if view.kind == "gap"}):
        found = run.clips_of(Part("holdout", view), store)
        if not store.lacking(found):
            clips[Part("holdout", view)] = found
    return clips


class Scorer:
    """Runs a team's probes over the parts of a run."""

    def __init__(
        self,
        run: Run,
        clips: ScoredClips,
        runner: ProbeRunner,
        stream: TokenStream,
        team: Team,
        pacer: Pacer,
    ) -> None:
        self.run, self.clips, self.runner, self.stream = run, clips, runner, stream
        self.team, self.pacer = team, pacer
        self.origins = {part: run.origin_of(part) for part in clips}

    @classmethod
    def alone(cls, run: Run, device: torch.device) -> Scorer:
        """A scorer for one process, outside any training."""
        store = run.store or TokenStore(run.work)
        runner = ProbeRunner(
            ProbeShape(run.recipe, store.layout, run.classes), device, [run.folder, run.work.root]
        )
        stream = TokenStream(store, device, run.recipe.train.batch_size, keep=False)
        pacer = Pacer(JobMessages(None, Rank()), Rank(), batch_bytes=1)
        return cls(run, scored_clips(run, store), runner, stream, ALONE, pacer)

    def score(
        self, probes: Sequence[nn.Module], part: Part, stage: tuple[int, ...]
    ) -> list[Logits]:
        """Each probe's logits [row, class] for a part. Only the team's leader gets them.

        For a scan these are the columns of the scan's outputs, and for any other view the columns
        of `start`.
        """
        shape, size = self.runner.shape, self.stream.clips
        is_scan = part.view.kind == "scan"
        columns = shape.outputs.scan_columns if is_scan else shape.outputs.start_columns
        width = columns.stop - columns.start
        rows = [clip.row for clip in self.clips[part]]
        mine = self.team.my_part(self.clips[part])
        batches = [mine[start : start + size] for start in range(0, len(mine), size)]
        micro = self.runner.micro_batch(len(probes), size, len(shape.seen))
        for probe in probes:
            self.team.share_buffers(probe)

        own, done = np.empty((len(probes), len(mine), width), np.float16), 0
        shown = self.team.number == 0 and self.team.is_leader
        with progress(f"Scoring {part}", len(mine), "clip", show=shown, brief=True) as bar:
            for records in self.stream.batches(self.pacer.paced(stage, batches)):
                while True:
                    try:
                        logits = self.runner.score(probes, records, micro.clips)[..., columns]
                        break
                    except torch.OutOfMemoryError:
                        micro = micro.smaller()
                own[:, done : done + len(records)] = logits.cpu().numpy()
                done += len(records)
                bar.update(len(records))

        count, scores = len(self.run.table(part)), []
        for logits_of_probe in own:
            if members := self.team.to_leader(logits_of_probe):
                scores.append(np.full((count, width), np.nan, np.float16))
                for place, theirs in enumerate(members):
                    scores[-1][rows[place :: self.team.size]] = theirs
        return scores

    def all_finite(self, logits: Logits, part: Part) -> bool:
        """Whether every row that has a clip is finite."""
        return bool(np.isfinite(logits[[clip.row for clip in self.clips[part]]]).all())

    def held_out_figures(self, logits: Logits) -> dict[str, dict[FieldName, float]]:
        """One probe's MT5R and top-1 on the held-out actions, ranked by its own probabilities."""
        classes, scored = self.run.classes, self.run.table(HOLDOUT)
        rows = np.flatnonzero(~scored.in_videos(self.run.videos_also_trained_on))
        if not len(rows):
            return {}
        actions, scores = scored.take(rows), logits[rows] + self.runner.objective.offset()
        top = top_labels(classes.or_priors(scores), classes)
        in_five, first = hits_of(top, actions), hits_of(top, actions, among=1)
        return {
            "mt5r": {f: class_mean(in_five[f], labels) for f, labels in actions.labels.items()},
            "top1": {field: 100 * float(hits.mean()) for field, hits in first.items()},
        }

    def outdated(self, folders: dict[int, ReplicaFolder]) -> list[tuple[Part, int, list[int]]]:
        """The parts, epochs and replicas whose scores are due, and can be made from kept probes."""
        due = []
        for part, origin in self.origins.items():
            last = self.run.recipe.train.epoch_count
            for epoch in [last] if part.view.kind == "scan" else range(1, last + 1):
                replicas = [
                    number
                    for number, folder in folders.items()
                    if folder.keeps_probe(epoch)
                    and folder.judge_scores(epoch, str(part), origin).standing is Standing.OUTDATED
                ]
                if replicas:
                    due.append((part, epoch, replicas))
        return due

    def score_with_kept_probes(self, folders: dict[int, ReplicaFolder], turn: int) -> bool:
        """Bring finished replicas' scores up to date, and tell whether any were due."""
        due = self.team.from_leader(self.outdated(folders) if self.team.is_leader else [])
        shown = self.team.number == 0 and self.team.is_leader
        with progress("Scoring with the kept probes", len(due), "pass", show=shown) as bar:
            for place, (part, epoch, replicas) in enumerate(due):
                probes = [self.runner.load_probe(folders[n].checked_probe(epoch)) for n in replicas]
                scores = self.score(probes, part, (turn, place))
                for number, logits in zip(replicas, scores, strict=False):
                    folders[number].write_scores(epoch, str(part), logits, self.origins[part])
                    folders[number].commit()
                bar.update()
        return bool(due)
