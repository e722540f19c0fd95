"""Recipes: everything that changes a result. Paths, devices and workers are flags instead."""

import difflib
import math
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from tapjepa.core.errors import TapJepaError

SHIPPED = Path(__file__).parent / "recipes"
MAX_RECIPE_BYTES = 1_000_000

Precision = Literal["auto", "fp32", "fp16", "bf16"]
Rescale = Literal["both", "encoder", "none"]
Pooling = Literal["space", "time", "even"]
FieldName = Literal["verb", "noun", "action"]
FIELDS: tuple[FieldName, ...] = get_args(FieldName)

_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Weights = Annotated[tuple[NonNegativeFloat, ...], _listed]


class Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A table of a recipe."""


class BackboneSettings(Section, frozen=True):
    """The frozen encoder and predictor (paper, section 2.2)."""

    checkpoint: str = "vjepa2_1_vitG_384"
    heads: PositiveInt | None = None
    predictor_heads: PositiveInt | None = None
    mask_token: NonNegativeInt = 0
    rescale_positions: Rescale = "both"
    precision: Precision = "auto"

    @field_validator("checkpoint")
    @classmethod
    def _usable_from_any_folder(cls, checkpoint: str) -> str:
        path = Path(checkpoint).expanduser()
        return str(path.absolute()) if checkpoint and path.exists() else checkpoint


class ClipSettings(Section, frozen=True):
    """The observed clip (paper, section 2.1)."""

    frames: int = Field(32, ge=2, le=128, multiple_of=2)
    resolution: int = Field(384, ge=32, le=1024, multiple_of=16)


class CacheSettings(Section, frozen=True):
    """What the token store holds."""

    draws: int = Field(4, ge=1, le=100)
    bits: Literal[4, 8, 16] = 8
    max_tokens: NonNegativeInt = 0
    pooling: Pooling = "time"
    compression: Literal["none", "zstd"] = "none"
    seed: int = Field(0, ge=0, lt=2**32)


class ProbeSettings(Section, frozen=True):
    """The attentive probes (paper, section 2.3)."""

    replicas: int = Field(8, ge=1, le=64)
    heads: PositiveInt = 16
    blocks: int = Field(4, ge=1, le=24)
    width: int = Field(0, ge=0, le=8192)
    max_tokens: NonNegativeInt = 0
    pooling: Pooling = "time"


class TrainSettings(Section, frozen=True):
    """The optimisation. A list of rates or decays gives each replica its own."""

    epochs: int = Field(20, ge=1, le=1000)
    holdout: float = Field(0.15, ge=0, le=1)
    batch_clips: int = Field(128, ge=1, le=65536)
    learning_rate: Annotated[tuple[PositiveFloat, ...], _listed] = (3e-4,)
    weight_decay: Weights = (0.01,)
    warmup: float = Field(0.05, ge=0, lt=1)
    clip_norm: PositiveFloat = 1.0
    token_dropout: float = Field(0.0, ge=0, lt=1)
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    seed: int = Field(0, ge=0, lt=2**32)


class FusionSettings(Section, frozen=True):
    """Both fusion stages (paper, section 2.4) and class balance. What is not given is fitted."""

    balance: Literal["auto", "off"] = "auto"
    first_epoch: NonNegativeInt = 0
    fit_weights: bool = True
    replica_weights: dict[FieldName, Weights] = {}
    epoch_weights: dict[FieldName, Weights] = {}
    prior_power: dict[FieldName, Annotated[float, Field(ge=0, le=3)]] = {}
    action_mix: Annotated[float, Field(ge=0, le=1)] | None = None

    def epochs(self, trained: int) -> range:
        """The fused epochs, counted from 1. By default the last 45%, which is 12 to 20 of 20."""
        if self.first_epoch > trained:
            raise TapJepaError(
                f"fusion.first_epoch is {self.first_epoch}, but there are {trained} epochs."
            )
        return range(self.first_epoch or trained - math.ceil(trained * 45 / 100) + 1, trained + 1)


class Recipe(Section, frozen=True):
    """The defaults are the `full` recipe."""

    backbone: BackboneSettings = BackboneSettings()
    clip: ClipSettings = ClipSettings()
    cache: CacheSettings = CacheSettings()
    probe: ProbeSettings = ProbeSettings()
    train: TrainSettings = TrainSettings()
    fusion: FusionSettings = FusionSettings()

    @model_validator(mode="after")
    def _one_value_or_one_a_replica(self) -> Self:
        for key in ("learning_rate", "weight_decay"):
            if (count := len(getattr(self.train, key))) not in (1, self.probe.replicas):
                raise ValueError(f"train.{key} has {count} values: give 1, or one for each replica")
        return self

    def flat(self, *sections: str) -> dict[str, Any]:
        """The settings of these sections (all, if none is named) under their dotted keys."""
        return {
            f"{section}.{key}": value
            for section, table in self.model_dump(mode="json").items()
            if section in sections or not sections
            for key, value in table.items()
        }

    def updated(self, settings: Mapping[str, Any]) -> "Recipe":
        """A validated copy with new values under dotted keys."""
        tables, known = self.model_dump(), self.flat()
        for dotted, value in settings.items():
            parts = dotted.split(".", 2)
            if ".".join(parts[:2]) not in known:
                nearest = difflib.get_close_matches(dotted, known, n=1, cutoff=0)[0]
                raise TapJepaError(f"Unknown setting {dotted}. Did you mean {nearest}?")
            section, key, *field = parts
            if field and not isinstance(tables[section][key], dict):
                raise TapJepaError(f"Unknown setting {dotted}. Did you mean {section}.{key}?")
            tables[section][key] = {**tables[section][key], field[0]: value} if field else value
        try:
            return Recipe.model_validate(tables)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"][:3]))
            given = f" {where}={fault['input']!r}" if where else "s"
            raise TapJepaError(f"Bad setting{given}: {fault['msg']}.") from None

    def with_sets(self, assignments: Iterable[str]) -> "Recipe":
        """A copy with `--set KEY=VALUE` assignments applied."""
        return self.updated(dict(map(_parse_assignment, assignments)))


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise TapJepaError(f"--set takes KEY=VALUE, as in cache.draws=2, not {assignment!r}.")
    for spelling in (text, f"[{text}]") if text else ():
        with suppress(tomllib.TOMLDecodeError):
            return key.strip(), tomllib.loads(f"value = {spelling}")["value"]
    return key.strip(), text.strip()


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


def load_recipe(name_or_path: str) -> Recipe:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise TapJepaError(f"No recipe {name_or_path}. Give a TOML file or {', '.join(shipped)}.")
    return Recipe().updated(read_settings(path))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One phrase for each key of `new` whose value is another in `old`."""
    return [
        f"{key} was {old.get(key)} and is now {value}"
        for key, value in new.items()
        if old.get(key) != value
    ]
