"""Recipes as TOML files: those that are shipped, and the user's own."""

import tomllib
from pathlib import Path
from typing import Any

import orjson

from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FusionSettings, Recipe

SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
MAX_RECIPE_BYTES = 1_000_000


def read_settings(path: Path) -> dict[str, Any]:
    """The settings of a TOML file under their dotted keys."""
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise TapJepaError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, so it is not a recipe.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise TapJepaError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    settings: dict[str, Any] = {}
    for section, table in tables.items():
        if isinstance(table, dict):
            settings |= {f"{section}.{key}": value for key, value in table.items()}
        else:
            settings[section] = table
    return settings


def recipe_settings(name_or_path: str) -> dict[str, Any]:
    """The settings that a shipped recipe or a file states."""
    path = SHIPPED.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise TapJepaError(f"No recipe {name_or_path}. Give a TOML file or {', '.join(SHIPPED)}.")
    return read_settings(path)


def load_recipe(name_or_path: str) -> Recipe:
    """A shipped recipe or a file, with the defaults for what it does not state."""
    return Recipe().updated(recipe_settings(name_or_path))


def fusion_as_toml(settings: FusionSettings) -> str:
    """A file that `read_settings` reads back."""
    lines = ["[fusion]"]
    for key, value in settings.model_dump(mode="json", exclude_none=True).items():
        entries = {key: value}
        if isinstance(value, dict):
            entries = {f"{key}.{field}": entry for field, entry in value.items()}
        lines += [f"{name} = {orjson.dumps(entry).decode()}" for name, entry in entries.items()]
    return "\n".join(lines) + "\n"
