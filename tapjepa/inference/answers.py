"""What a model answers."""

from dataclasses import dataclass, field

from tapjepa.core.data.labels import FieldName
from tapjepa.fuse.memory import describe_remembered


@dataclass(frozen=True)
class Guess:
    """One class that may come next."""

    name: str
    id: str
    score: float
    """What the class is ranked by: its fused score, or its balanced one."""
    probability: float


@dataclass(frozen=True)
class Prediction:
    """The best classes for an action that starts at `at`. A model of one label has no others."""

    at: float
    frame_times: list[float]
    verb: list[Guess]
    noun: list[Guess]
    action: list[Guess]
    remembered: dict[FieldName, dict[str, float]] = field(default_factory=dict)
    """With history: the classes most seen of late, and the fraction of that time for each."""

    @property
    def guesses(self) -> dict[FieldName, list[Guess]]:
        """The guesses of the fields that the model has."""
        fields: dict[FieldName, list[Guess]] = {"verb": self.verb, "noun": self.noun}
        return {name: some for name, some in fields.items() if some} | {"action": self.action}

    def __str__(self) -> str:
        first, last = self.frame_times[0], self.frame_times[-1]
        lines = [f"Action at {self.at:g} s, from frames at {first:.2f} to {last:.2f} s"]
        for name, guesses in self.guesses.items():
            lines.append(
                f"  {name:<7}" + ", ".join(f"{g.name} {g.probability:.0%}" for g in guesses)
            )
        if self.remembered:
            lines.append(f"  lately {describe_remembered(self.remembered)}")
        return "\n".join(lines)
