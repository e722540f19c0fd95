"""Recipes: everything that changes a result. Paths, devices and workers are flags instead."""

import difflib
import math
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from tapjepa.core.data.labels import FieldName
from tapjepa.core.data.moments import WAIT_BINS
from tapjepa.core.data.windows import View, Window, format_seconds, to_ns
from tapjepa.core.errors import TapJepaError

MAX_TOKENS = 1_000_000
DIVISION_SETTINGS = ("train.holdout", "train.holdout_participants", "train.folds")
"""The settings that say what is kept out of training. Naming a recipe never resets them."""
USUAL_EPOCHS, USUAL_BATCH, USUAL_RATE = 20, 128, 3e-4

Precision = Literal["auto", "fp32", "fp16", "bf16"]
Products = Literal["auto", "float", "int8"]
Rescale = Literal["both", "encoder", "none"]
Pooling = Literal["space", "time", "even"]
Loss = Literal["focal", "cross_entropy", "balanced_softmax"]


def _as_list(value: object) -> object:
    """One value stands for a list of one, and an empty text for an empty list."""
    if isinstance(value, list | tuple):
        return value
    return [] if value == "" else [value]


def _as_names(value: object) -> object:
    """Parse names, as in `C,F`. A name that looks like a number stays a name."""
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return sorted({" ".join(str(part).split()) for part in parts} - {""})


_listed = BeforeValidator(_as_list)
Weights = Annotated[tuple[Annotated[float, Field(ge=0, le=1e9)], ...], _listed]
Gap = Annotated[float, Field(ge=0.001, le=60)]
Level = Annotated[int, Field(ge=0, le=5)]
TokenBudget = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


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
    depth: float = Field(1.0, gt=0, le=1)
    predictor: bool = True
    products: Products = "float"

    def blocks(self, encoder_depth: int) -> int:
        """After how many of the encoder's blocks its tokens are taken."""
        return max(1, math.floor(self.depth * encoder_depth + 0.5))

    @field_validator("checkpoint")
    @classmethod
    def _usable_from_any_folder(cls, checkpoint: str) -> str:
        path = Path(checkpoint).expanduser()
        return str(path.absolute()) if checkpoint and path.exists() else checkpoint


class ClipSettings(Section, frozen=True):
    """The observed clip (paper, section 2.1)."""

    frames: int = Field(32, ge=2, le=128, multiple_of=2)
    resolution: int = Field(384, ge=32, le=1024, multiple_of=16)
    fps: float = Field(8.0, ge=0.1, le=240)
    gap: Gap = 1.0
    extra_gaps: Annotated[tuple[Gap, ...], _listed, Field(max_length=32)] = ()


class CacheSettings(Section, frozen=True):
    """What the token store holds."""

    plain: bool = True
    draws: int = Field(2, ge=0, le=100)
    flip: bool = True
    bits: Literal[1, 2, 4, 8, 16] = 8
    max_tokens: TokenBudget = 0
    pooling: Pooling = "time"
    compression: Literal["none", "zstd"] = "none"
    seed: int = Field(0, ge=0, lt=2**32)


class HistorySettings(Section, frozen=True):
    """The scan that lets the last minutes inform a prediction."""

    enabled: bool = False
    stride: Annotated[float, Field(ge=0.25, le=600)] | Literal["auto"] = "auto"


class ContinuousSettings(Section, frozen=True):
    """Training on every moment, to tell what is under way, what comes next, and when."""

    enabled: bool = False
    horizon: float = Field(5.0, ge=0.1, le=3600)


class ProbeSettings(Section, frozen=True):
    """The attentive probes (paper, section 2.3)."""

    replicas: int = Field(8, ge=1, le=64)
    kind: Literal["attentive", "simple", "auto"] = "attentive"
    heads: PositiveInt = 16
    blocks: int = Field(4, ge=1, le=24)
    width: Annotated[int, Field(ge=0, le=8192)] | Literal["auto"] = 0
    dropout: float = Field(0.0, ge=0, lt=1)
    max_tokens: TokenBudget = 0
    pooling: Pooling = "time"
    tokens: Literal["both", "encoder", "predictor"] = "both"
    action_head: Literal["own", "composed", "auto"] = "own"
    module: str = ""

    @model_validator(mode="after")
    def _settings_of_its_kind(self) -> Self:
        if self.kind == "simple" and self.blocks > 1:
            raise ValueError("probe.kind=simple has one block. For more, set probe.kind=attentive")
        return self


class TrainSettings(Section, frozen=True):
    """The optimisation. A list of rates or decays gives each replica its own."""

    epochs: Annotated[int, Field(ge=1, le=1000)] | Literal["auto"] = 20
    holdout: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    holdout_participants: Annotated[tuple[str, ...], BeforeValidator(_as_names)] = ()
    folds: int = Field(0, ge=0, le=1000)
    loss: Loss = "focal"
    plain_epochs: float = Field(0.5, gt=0, le=1)
    batch_clips: Annotated[int, Field(ge=1, le=65536)] | Literal["auto"] = "auto"
    learning_rate: Annotated[tuple[PositiveFloat, ...], _listed] | Literal["auto"] = (USUAL_RATE,)
    weight_decay: Weights = (0.01,)
    warmup: float = Field(0.05, ge=0, lt=1)
    clip_norm: PositiveFloat = 1.0
    token_dropout: float = Field(0.0, ge=0, lt=1)
    precision: Precision = "auto"
    seed: int = Field(0, ge=0, lt=2**32)
    score_test: Literal["every_epoch", "fused_epochs"] = "every_epoch"

    @model_validator(mode="after")
    def _one_way_to_hold_out(self) -> Self:
        if self.folds == 1:
            raise ValueError("train.folds must be at least 2, or 0 for no cross-validation")
        if self.folds and self.holdout_participants:
            raise ValueError("give train.folds or train.holdout_participants, not both")
        return self

    @property
    def splits_anew(self) -> bool:
        """Whether runs pool train and validation, and divide them again by participant."""
        return bool(self.folds or self.holdout_participants)

    # A run stores these three settings with `auto` resolved. Until a run exists, `auto` counts as
    # the usual value.
    @property
    def rates(self) -> tuple[float, ...]:
        """The peak rate, or one for each replica."""
        return (USUAL_RATE,) if self.learning_rate == "auto" else self.learning_rate

    @property
    def batch_size(self) -> int:
        """The number of clips in a batch."""
        return USUAL_BATCH if self.batch_clips == "auto" else self.batch_clips

    @property
    def epoch_count(self) -> int:
        """The number of epochs."""
        return USUAL_EPOCHS if self.epochs == "auto" else self.epochs


class FusionSettings(Section, frozen=True):
    """Both stages (paper, section 2.4), history and class balance. What is not given is fitted."""

    balance: Literal["auto", "off"] = "auto"
    history: Literal["auto", "on", "off"] = "auto"
    first_epoch: NonNegativeInt = 0
    last_fraction: float = Field(0.45, gt=0, le=1)
    fit_weights: bool = True
    replica_weights: dict[FieldName, Weights] = {}
    epoch_weights: dict[FieldName, Weights] = {}
    history_weights: dict[FieldName, tuple[Annotated[float, Field(ge=-1e3, le=1e3)], ...]] = {}
    prior_power: dict[FieldName, Annotated[float, Field(ge=0, le=3)]] = {}
    action_mix: Annotated[float, Field(ge=0, le=1)] | None = None
    supervision: tuple[Level, Level, Level] | None = None

    def epochs(self, trained: int) -> range:
        """The fused epochs, counted from 1. By default the last 45%, which is 12 to 20 of 20."""
        if self.first_epoch > trained:
            raise TapJepaError(
                f"fusion.first_epoch is {self.first_epoch}, but there are {trained} epochs."
            )
        count = math.ceil(trained * Fraction(str(self.last_fraction)))
        return range(self.first_epoch or trained - count + 1, trained + 1)


class Recipe(Section, frozen=True):
    """Every setting. The defaults are the `full` recipe."""

    backbone: BackboneSettings = BackboneSettings()
    clip: ClipSettings = ClipSettings()
    cache: CacheSettings = CacheSettings()
    history: HistorySettings = HistorySettings()
    continuous: ContinuousSettings = ContinuousSettings()
    probe: ProbeSettings = ProbeSettings()
    train: TrainSettings = TrainSettings()
    fusion: FusionSettings = FusionSettings()

    @model_validator(mode="after")
    def _one_value_or_one_a_replica(self) -> Self:
        lists = {"learning_rate": self.train.rates, "weight_decay": self.train.weight_decay}
        for key, values in lists.items():
            if (count := len(values)) not in (1, self.probe.replicas):
                raise ValueError(f"train.{key} has {count} values: give 1, or one for each replica")
        return self

    @model_validator(mode="after")
    def _something_to_train_on(self) -> Self:
        if not (self.cache.draws or self.cache.plain):
            raise ValueError("cache.draws=0 needs cache.plain=true, or training has no view")
        return self

    @model_validator(mode="after")
    def _something_for_probes_to_see(self) -> Self:
        if self.probe.tokens == "predictor" and not self.backbone.predictor:
            raise ValueError("probe.tokens=predictor needs tokens with backbone.predictor=true")
        return self

    @model_validator(mode="after")
    def _waits_fine_enough_for_alerts(self) -> Self:
        longest_ns = WAIT_BINS * self.soon_ns
        if self.continuous.enabled and self.horizon_ns > longest_ns:
            raise ValueError(
                f"with this clip.gap, set continuous.horizon to {format_seconds(longest_ns)} or "
                "less, or the predicted wait is too coarse for alerts"
            )
        return self

    @property
    def window(self) -> Window:
        """The instants that this recipe's clips show."""
        fps = Fraction(str(self.clip.fps))
        return Window(self.clip.frames, fps, to_ns(self.clip.gap), self.cache.seed)

    @property
    def test_epochs(self) -> range:
        """The epochs after which the test split is scored."""
        if self.train.score_test == "fused_epochs":
            return self.fusion.epochs(self.train.epoch_count)
        return range(1, self.train.epoch_count + 1)

    @property
    def draws(self) -> list[View]:
        """The augmented views."""
        return [View("draw", number) for number in range(self.cache.draws)]

    @property
    def extra_gaps(self) -> list[View]:
        """The plain views at other gaps than the recipe's own."""
        gaps = sorted(set(self.clip.extra_gaps) - {self.clip.gap})
        return [View("gap", to_ns(gap)) for gap in gaps]

    @property
    def scan(self) -> View | None:
        """The view that history and continuous anticipation share, if either is enabled."""
        if not (self.history.enabled or self.continuous.enabled):
            return None
        stride = self.history.stride
        return View("scan", self.window.span_ns if stride == "auto" else to_ns(stride))

    @property
    def soon_ns(self) -> int:
        """The time within which a start counts as soon: two gaps after the cut-off."""
        return 2 * to_ns(self.clip.gap)

    @property
    def horizon_ns(self) -> int:
        """The longest wait that is predicted. It is never shorter than `soon_ns`."""
        return max(to_ns(self.continuous.horizon), self.soon_ns)

    def flat(self, *sections: str) -> dict[str, Any]:
        """The settings of these sections (all, if none is named) under their dotted keys."""
        return {
            f"{section}.{key}": value
            for section, table in self.model_dump(mode="json").items()
            if section in sections or not sections
            for key, value in table.items()
        }

    def updated(self, settings: Mapping[str, Any]) -> Recipe:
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
            is_by_field = isinstance(known.get(".".join(map(str, fault["loc"][:2]))), dict)
            where = ".".join(map(str, fault["loc"][: 3 if is_by_field else 2]))
            given = f" {where}={fault['input']!r}" if "." in where else "s"
            cause = fault["msg"].removeprefix("Value error, ")
            raise TapJepaError(f"Bad setting{given}: {cause}.") from None

    def with_sets(self, assignments: Iterable[str]) -> Recipe:
        """A copy with `--set KEY=VALUE` assignments applied."""
        return self.updated(parse_sets(assignments))


def parse_sets(assignments: Iterable[str]) -> dict[str, Any]:
    """The values of `--set KEY=VALUE` assignments, under their dotted keys."""
    return dict(map(_parse_assignment, assignments))


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise TapJepaError(f"--set takes KEY=VALUE, as in cache.draws=2, not {assignment!r}.")
    if key.strip() == "train.holdout_participants":
        return key.strip(), text
    for spelling in (text, f"[{text}]") if text else ():
        with suppress(tomllib.TOMLDecodeError):
            return key.strip(), tomllib.loads(f"value = {spelling}")["value"]
    return key.strip(), text.strip()
