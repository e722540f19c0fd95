"""What each stored thing was made from, and whether that still holds.

A thing records its origin as named facts. Whoever uses it states the same facts as they are now,
and `judge` compares the two.

    thing      made from
    store      the weights and the token settings
    clips      their source video, whose content gives them an edition
    probes     the store's facts, their own settings, the run's rows, and the editions trained on
    scores     their probes, and the editions that were scored
    compacted  the facts and the editions of the store that it was derived from
"""

import hashlib
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from tapjepa.core.data.annotations import Actions, Split
from tapjepa.core.errors import StoreError, first_few
from tapjepa.core.recipe import Recipe

Facts = dict[str, Any]

SKIPPED = "skipped"
"""In the place of an edition, for a video that is left out on purpose."""
VIEW_SETTINGS = (
    "cache.plain",
    "cache.draws",
    "clip.extra_gaps",
    "history.enabled",
    "history.stride",
    "continuous.enabled",
    "continuous.horizon",
)
"""Settings that choose which clips are wanted and change no clip, so a store can gain views."""
FORMER_VALUES: Facts = {
    "backbone.depth": 1.0,
    "backbone.predictor": True,
    "backbone.products": "float",
    "cache.pooling": "time",
    "train.score_test": "every_epoch",
    "probe.kind": "attentive",
    "probe.dropout": 0.0,
    "continuous.enabled": False,
    "continuous.horizon": 5.0,
    "train.folds": 0,
    "train.holdout_participants": [],
}
"""The value that each fact had in things that were stored before the fact was recorded."""
NOT_STATED = "not recorded"


class Standing(Enum):
    """What may be done with a stored thing."""

    CURRENT = "current"
    OUTDATED = "outdated"
    """The thing can be brought up to date."""
    REFUSED = "refused"


class Verdict(NamedTuple):
    """A thing's standing, and the changes that are the reason for it."""

    standing: Standing
    changes: list[str]

    @property
    def is_current(self) -> bool:
        """Whether nothing changed."""
        return self.standing is Standing.CURRENT

    def require_current(self, problem: str, advice: str) -> None:
        """Raise an error that gives the reason, unless the thing is current."""
        if not self.is_current:
            raise StoreError(f"{problem}: {first_few(self.changes, '; ')}. {advice}")


def judge(made_from: Mapping[str, Any], now: Mapping[str, Any], renewable: bool = False) -> Verdict:
    """The standing of a thing with this origin. `renewable` says that it can be made again.

    Every fact counts. Where one side omits a fact, its value in `FORMER_VALUES` is used. An omitted
    fact with no such value counts as a change.
    """
    before, after = FORMER_VALUES | dict(made_from), FORMER_VALUES | dict(now)
    changes = [
        _describe(name, before.get(name, NOT_STATED), after.get(name, NOT_STATED))
        for name in before | after
        if before.get(name, NOT_STATED) != after.get(name, NOT_STATED)
    ]
    if not changes:
        return Verdict(Standing.CURRENT, [])
    return Verdict(Standing.OUTDATED if renewable else Standing.REFUSED, changes)


def judge_overlap(
    made_from: Mapping[str, Any], now: Mapping[str, Any], renewable: bool = False
) -> Verdict:
    """Like `judge`, but comparing only the facts that both sides state.

    Use it where only some facts are known now, or where the thing used only some. A video that a
    store gains later then does not outdate the things that never used it.
    """
    before = FORMER_VALUES | dict(made_from)
    shared = [name for name in before if name in now]
    return judge({n: before[n] for n in shared}, {n: now[n] for n in shared}, renewable)


def _describe(name: str, old: Any, new: Any) -> str:
    if SKIPPED in (old, new):
        return f"{name} are now skipped" if new == SKIPPED else f"{name} are no longer skipped"
    if any(re.fullmatch(r"[0-9a-f]{16,}", str(value)) for value in (old, new)):
        return f"{name} changed"
    return f"{name} was {old} and is now {new}"


def digest(*parts: str | bytes) -> str:
    """A short hash, to record in the place of a long fact."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:16]


def token_settings(recipe: Recipe) -> Facts:
    """The settings that shape tokens, as far as they are known before the weights are opened."""
    settings = {k: v for k, v in recipe.flat("clip", "cache").items() if k not in VIEW_SETTINGS}
    if not recipe.cache.max_tokens:
        del settings["cache.pooling"]
    return settings | {
        "backbone.depth": recipe.backbone.depth,
        "backbone.predictor": recipe.backbone.predictor,
        "backbone.mask_token": recipe.backbone.mask_token,
        "backbone.rescale_positions": recipe.backbone.rescale_positions,
    }


def extraction_settings(recipe: Recipe) -> Facts:
    """The settings that no later stage can change."""
    return recipe.flat("backbone") | token_settings(recipe)


def probe_settings(recipe: Recipe) -> Facts:
    """The settings that shape a run's probes, given its tokens."""
    views = {"cache.plain": recipe.cache.plain, "cache.draws": recipe.cache.draws}
    return recipe.flat("probe", "train", "history", "continuous") | views


def action_facts(split: Split, actions: Actions) -> Facts:
    """A fact that stands for a split's actions and their starts."""
    columns = "\n".join(actions.ids), "\n".join(actions.video_ids), actions.start_ns.tobytes()
    return {f"the {split} actions": digest(*columns)}


def label_facts(split: Split, actions: Actions) -> Facts:
    """A fact that stands for a split's labels, as numbers. Renaming a class does not change it."""
    labels = (column.tobytes() for column in actions.annotated.values())
    return {f"the {split} labels": digest(*labels)}


def stop_facts(split: Split, actions: Actions) -> Facts:
    """A fact that stands for a split's stop times, on which only the scan's outputs depend."""
    return {f"the {split} stop times": digest(actions.stop_ns.tobytes())}


def clip_facts(editions: Mapping[str, str | None]) -> Facts:
    """A fact for each video: the edition of its clips, None if it has no clips, or SKIPPED."""
    return {f"the clips of {video}": edition for video, edition in editions.items()}
