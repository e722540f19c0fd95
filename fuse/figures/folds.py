"""The results of a cross-validation: every action, as scored by the fold that kept it out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Labels, LabelSpace
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.store.runs import Run
from tapjepa.fuse.balance import starting_balances
from tapjepa.fuse.results import Results


def untuned(settings: FusionSettings, run: Run) -> FusionSettings:
    """Settings under which a fold fits only history, since history has no untuned weights."""
    start = starting_balances(settings, run.classes)
    fixed = {
        "fit_weights": False,
        "prior_power": {field: balance.power for field, balance in start.items()},
        "action_mix": start["action"].mix,
    }
    return settings.model_copy(update=fixed)


def common_space(runs: Sequence[Run]) -> LabelSpace:
    """Every class name of these runs. The first run's classes keep their numbers."""
    first, *others = (run.annotations.space for run in runs)
    if runs[0].annotations.layout == "epic":
        return first
    names = {
        field: list(
            dict.fromkeys([*own, *(name for space in others for name in space.names[field])])
        )
        for field, own in first.names.items()
    }
    return LabelSpace(names)


def pooled(runs: Sequence[Run], results: Sequence[Results]) -> Results:
    """The runs' results together, sorted by id, and numbered as `common_space` is."""
    space = common_space(runs)

    def joined(parts: list[Labels]) -> Labels:
        own = [
            part
            if run.annotations.layout == "epic"
            else run.annotations.space.translate(part, space)
            for run, part in zip(runs, parts, strict=True)
        ]
        return {field: np.concatenate([part[field] for part in own]) for field in own[0]}

    actions = Actions.joined([some.actions for some in results])
    whole = Results(
        replace(actions, annotated=joined([some.actions.annotated for some in results])),
        joined([_five(some.plain) for some in results]),
        joined([_five(some.final) for some in results]),
    )
    return whole.take(np.argsort(actions.ids))


def _five(top: Labels) -> Labels:
    """Pad to five labels, for a fold that knows fewer. Repeating its last guess adds no hit."""
    return {f: np.pad(some, ((0, 0), (0, 5 - some.shape[1])), "edge") for f, some in top.items()}
