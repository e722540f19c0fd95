"""Which recipe an extraction follows."""

from collections.abc import Iterable
from pathlib import Path

from tapjepa.core.recipe import Recipe, parse_sets
from tapjepa.core.recipe_files import SHIPPED, recipe_settings
from tapjepa.core.store.lineage import VIEW_SETTINGS
from tapjepa.core.store.tokens import has_store
from tapjepa.core.store.work import STORE_NAME, Work


def choose_recipe(name: str | None, root: Path | None, sets: Iterable[str]) -> Recipe:
    """The named recipe, or else the work folder's own, or else `full`; then `--set`.

    A store keeps its views unless the user's own file or `--set` names others. So the same command
    never starts days of new extraction because a default has changed.
    """
    stored = Work.open(root).recipe if root is not None and Work.exists(root) else None
    if name is None and stored:
        return stored.with_sets(sets)
    settings = recipe_settings(name or "full")
    if root and stored and has_store(root / STORE_NAME):
        views = {key: value for key, value in stored.flat().items() if key in VIEW_SETTINGS}
        settings = settings | views if name in SHIPPED else views | settings
    return Recipe().updated(settings | parse_sets(sets))
