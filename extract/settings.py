"""Which recipe an extraction follows."""

from collections.abc import Iterable
from pathlib import Path

from tapjepa.core.recipe import DIVISION_SETTINGS, Recipe, parse_sets
from tapjepa.core.recipe_files import SHIPPED, recipe_settings
from tapjepa.core.store.editing import with_views_of
from tapjepa.core.store.lineage import VIEW_SETTINGS
from tapjepa.core.store.tokens import has_store
from tapjepa.core.store.work import STORE_NAME, Work
from tapjepa.core.system.console import say


def choose_recipe(name: str | None, root: Path | None, sets: Iterable[str]) -> Recipe:
    """The named recipe, or else the work folder's own, or else `full`; then `--set`.

    A store keeps its views and its hold-out unless the user's own file or `--set` names others. So
    the same command never starts days of new extraction because a default has changed.
    """
    if root is None or not Work.exists(root):
        return Recipe().updated(recipe_settings(name or "full") | parse_sets(sets))
    stored = Work.open(root).recipe
    settings = stored.flat() if name is None else recipe_settings(name)
    if not has_store(root / STORE_NAME):
        return Recipe().updated(settings | parse_sets(sets))
    views = {
        key: value
        for key, value in stored.flat().items()
        if key in VIEW_SETTINGS + DIVISION_SETTINGS
    }
    settings = settings | views if name in SHIPPED else views | settings
    asked = Recipe().updated(settings | parse_sets(sets))
    if (kept := with_views_of(stored, asked)) != asked:
        say(
            f"A store gives up no training view, so {root} keeps cache.draws={kept.cache.draws} "
            f"and cache.plain={str(kept.cache.plain).lower()}. `train-probes` can use fewer."
        )
    return kept
