"""The nine figures of a validation file, alone or against another."""

from pathlib import Path
from typing import Any

from tapjepa.core.data.annotation_files import read_annotations
from tapjepa.core.scoring.metrics import Figures, Hits, hits_of, nine_figures
from tapjepa.fuse.challenge_reader import read_top_labels


def evaluate(path: Path, folder: Path, against: Path | None) -> tuple[Figures, Figures | None]:
    """The file's figures, and their paired differences from those of `against`."""
    annotations = read_annotations(folder, ["validation"])
    actions = annotations.split("validation")
    sizes = len(annotations.verb_names), len(annotations.noun_names)

    def hits(file: Path) -> Hits:
        return hits_of(read_top_labels(file, actions.narration_ids, *sizes), actions)

    ours = hits(path)
    difference = nine_figures(ours, actions, annotations, hits(against)) if against else None
    return nine_figures(ours, actions, annotations), difference


def figures_as_json(figures: Figures) -> dict[str, Any]:
    def part(which: int | slice) -> dict[str, Any]:
        return {subset: {f: row[f][which] for f in row} for subset, row in figures.items()}

    return part(0) | {"intervals": part(slice(1, 3))}
