"""Predictions as text, a piece for each, so that none waits for the next."""

import textwrap
from collections.abc import Iterable, Iterator

import orjson

from tapjepa.commands.formats import as_json_text, csv_line
from tapjepa.inference.answers import Prediction


def as_text(predictions: Iterable[Prediction]) -> Iterator[str]:
    """For people."""
    for number, prediction in enumerate(predictions):
        yield ("\n" if number else "") + f"{prediction}\n"


def as_json(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One list."""
    opening = "["
    for prediction in predictions:
        yield f"{opening}\n{textwrap.indent(as_json_text(prediction), '  ')}"
        opening = ","
    yield "[]\n" if opening == "[" else "\n]\n"


def as_json_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One object a line."""
    return (orjson.dumps(prediction).decode() + "\n" for prediction in predictions)


def as_csv(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One row for each guess."""
    header = csv_line(["at", "field", "rank", "name", "id", "probability", "score"])
    for prediction in predictions:
        yield header + "".join(
            csv_line(
                [prediction.at, field, rank, guess.name, guess.id, guess.probability, guess.score]
            )
            for field, guesses in prediction.guesses.items()
            for rank, guess in enumerate(guesses, start=1)
        )
        header = ""
