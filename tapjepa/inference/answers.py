"""What a model answers."""

from dataclasses import dataclass

from tapjepa.core.recipe import FIELDS


@dataclass(frozen=True)
class Guess:
    name: str
    id: str
    score: float
    """What the class is ranked by: its fused score, or its balanced one."""
    probability: float


@dataclass(frozen=True)
class Prediction:
    at: float
    frame_times: list[float]
    verb: list[Guess]
    noun: list[Guess]
    action: list[Guess]

    def __str__(self) -> str:
        first, last = self.frame_times[0], self.frame_times[-1]
        lines = [f"Action at {self.at:g} s, from frames at {first:.2f} to {last:.2f} s"]
        for field in FIELDS:
            guesses = (f"{guess.name} {guess.probability:.0%}" for guess in getattr(self, field))
            lines.append(f"  {field:<7}{', '.join(guesses)}")
        return "\n".join(lines)
