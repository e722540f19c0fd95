"""Printing predictions one at a time, so that no prediction waits for the next."""

import textwrap
from collections.abc import Iterable, Iterator

import orjson

from tapjepa.commands.formats import as_json_text, csv_line
from tapjepa.inference.answers import ContinuousPrediction, Prediction


def as_text(predictions: Iterable[Prediction]) -> Iterator[str]:
    """A paragraph for each prediction."""
    for number, prediction in enumerate(predictions):
        yield ("\n" if number else "") + f"{prediction}\n"


def as_json(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One JSON list, in pieces."""
    opening = "["
    for prediction in predictions:
        yield f"{opening}\n{textwrap.indent(as_json_text(prediction), '  ')}"
        opening = ","
    yield "[]\n" if opening == "[" else "\n]\n"


def as_json_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One object a line."""
    return (orjson.dumps(prediction).decode() + "\n" for prediction in predictions)


def as_csv(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One row for each guess. A continuous model's rows all repeat its wait and its alert."""
    for number, prediction in enumerate(predictions):
        when: dict[str, object] = {}
        if isinstance(prediction, ContinuousPrediction):
            wait = prediction.seconds_to_next
            when = {f"seconds_to_next_{name}": seconds for name, seconds in vars(wait).items()}
            when |= {"starts_soon": prediction.starts_soon, "alert": int(prediction.alert)}
        rows: list[list[object]] = [
            [prediction.at, field, rank, g.name, g.id, g.probability, g.score, *when.values()]
            for field, guesses in prediction.guesses.items()
            for rank, g in enumerate(guesses, start=1)
        ]
        if not number:
            rows.insert(0, ["at", "field", "rank", "name", "id", "probability", "score", *when])
        yield "".join(map(csv_line, rows))
