"""What a model answers."""

from dataclasses import dataclass, field

from tapjepa.core.data.labels import FieldName
from tapjepa.fuse.history.recall import describe_remembered


@dataclass(frozen=True)
class Guess:
    """One class that may come next."""

    name: str
    id: str
    score: float
    """What the class is ranked by: its fused score, or its balanced score."""
    probability: float


@dataclass(frozen=True)
class Wait:
    """The 10th, 50th and 90th percentiles of the seconds to the next start, up to the horizon."""

    low: float
    median: float
    high: float


@dataclass(frozen=True)
class Prediction:
    """The best classes if an action starts at `at`.

    A model that was trained on a single label has only `action`; `verb` and `noun` are then empty.
    """

    at: float
    frame_times: list[float]
    verb: list[Guess]
    noun: list[Guess]
    action: list[Guess]
    remembered: dict[FieldName, dict[str, float]] = field(default_factory=dict)
    """With history: the classes most seen of late, and the fraction of that time for each."""

    @property
    def guesses(self) -> dict[str, list[Guess]]:
        """The lists of guesses that the model has, by name."""
        fields = {"verb": self.verb, "noun": self.noun, "action": self.action}
        return {name: some for name, some in fields.items() if some}

    def __str__(self) -> str:
        first, last = self.frame_times[0], self.frame_times[-1]
        lines = [
            f"If an action starts at {self.at:g} s, from frames at {first:.2f} to {last:.2f} s"
        ]
        for name, guesses in self.guesses.items():
            lines.append(
                f"  {name:<7}" + ", ".join(f"{g.name} {g.probability:.0%}" for g in guesses)
            )
        if self.remembered:
            lines.append(f"  lately {describe_remembered(self.remembered)}")
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class ContinuousPrediction(Prediction):
    """A prediction of a model that was trained on every moment. Waits count from the cut-off."""

    now: list[Guess]
    """What is under way. The id `none` is no action."""
    next: list[Guess]
    """The first action to start, however late."""
    seconds_to_next: Wait
    starts_soon: float
    """The probability that some action starts within two gaps."""
    alert: bool
    """True once for each expected start."""

    @property
    def guesses(self) -> dict[str, list[Guess]]:
        """The lists of guesses by name: the fields, and then `now` and `next`."""
        return super().guesses | {"now": self.now, "next": self.next}

    @property
    def when(self) -> str:
        """The wait in words."""
        wait = self.seconds_to_next
        spread = f"{wait.low:.1f} to {wait.high:.1f}"
        return f"in {wait.median:.1f} s ({spread}), {self.starts_soon:.0%} soon"

    def __str__(self) -> str:
        return f"{super().__str__()}\n  when   {self.when}{', ALERT' if self.alert else ''}"
