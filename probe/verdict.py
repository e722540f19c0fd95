"""Telling the user when a run does no better than guessing the most frequent class."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from tapjepa.core.errors import StoreError
from tapjepa.core.scoring.metrics import accuracy_figure
from tapjepa.core.scoring.objectives import objective_for
from tapjepa.core.store.runs import HOLDOUT, TEST, Run

ADVICE = (
    "Check the labels and their times in `tapjepa report`. Then try `--recipe fast`, whose probes "
    "suit few actions; more train.epochs; or a shorter clip.gap. `tapjepa pilot` tells whether "
    "other tokens show more."
)


def learnt_nothing_note(runs: Sequence[Run], replicas: Sequence[Collection[int]]) -> str | None:
    """For a run or its folds, by the last epoch's action top-1 of these replicas of each."""
    ours: list[np.ndarray] = []
    baseline: list[np.ndarray] = []
    videos: list[str] = []
    with suppress(StoreError):
        for run, numbers in zip(runs, replicas, strict=True):
            hits, guessed, own_videos = _hits(run, numbers)
            ours.append(hits)
            baseline.append(guessed)
            videos += own_videos
    if len(ours) < len(runs) or not videos:
        return None
    hits, guessed = np.concatenate(ours), np.concatenate(baseline)
    gain = accuracy_figure(hits - guessed, videos)
    if gain.value > 0 and not gain.low <= 0:
        return None
    verdict = "may have learnt nothing" if gain.value > 0 else "has learnt nothing"
    margin = f", and on {len(videos):,} actions that gain may be luck" if gain.value > 0 else ""
    return (
        f"Run {runs[0].name} {verdict}: its held-out top-1 is {100 * hits.mean():.1f}, where the "
        f"frequency baseline gets {100 * guessed.mean():.1f}{margin}.\n{ADVICE}"
    )


def _hits(run: Run, replicas: Collection[int]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The replicas' mean hits, the baseline's, and the video of each held-out action."""
    part, classes = TEST if run.recipe.train.folds else HOLDOUT, run.classes
    table, span = run.table(part), classes.spans["action"]
    rows = np.flatnonzero(~table.in_videos(run.videos_also_trained_on))
    true = classes.columns("action", table.labels["action"][rows])
    most_frequent = classes.counts["action"].argmax()
    offset = objective_for(run.recipe.train.loss, classes).offset()
    hits = []
    for replica in replicas:
        logits = run.scores(replica, run.recipe.train.epoch_count, part).read(rows) + offset
        hits.append(classes.or_priors(logits)[:, span].argmax(axis=1) == true)
    return np.mean(hits, axis=0), true == most_frequent, table.take(rows).video_ids
