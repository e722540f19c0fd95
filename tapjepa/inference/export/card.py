"""The short model card of an exported folder."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import PurePath

from tapjepa.fuse.figures.summary import Summary
from tapjepa.inference.export.saved_model import ModelDocument

CARD_NAME = "README.md"
METAS_CAVEAT = (
    "Meta's probes were trained on a window that usually shows the action, and here they see only "
    "what comes before it. On that legal window a third party (1Tyson/Testing-And-Research-VJEPA) "
    "measured an action recall of about 14 for the ViT-L probe, not Meta's 32.7. No such figure is "
    "known for the ViT-g probe. TAP-JEPA's authors have not run Meta's real files: the import is "
    "tested on random weights in the same form."
)


def model_card(model: ModelDocument, summary: Summary, cost: str | None) -> str:
    """What an exported model is, how well it did, and how to use it, in Markdown."""
    tables = [f"```\n{table}\n```" for table in (str(summary), cost) if table]
    return _card(model, f"Exported by TAP-JEPA {version('tapjepa')}.", tables)


def imported_card(model: ModelDocument, file_name: str, changes: Sequence[str]) -> str:
    """The card of one of Meta's probes. `changes` are the settings that the user gave it."""
    byline = (
        f"Imported by TAP-JEPA {version('tapjepa')} from {_code(file_name)}, as one of Meta's "
        "probes for EPIC-KITCHENS-100, whose licence, CC BY-NC 4.0, forbids commercial use."
    )
    results = [METAS_CAVEAT]
    if changes:
        results.append(f"It was imported with other settings: {', '.join(map(_code, changes))}.")
    return _card(model, byline, results)


def _card(model: ModelDocument, byline: str, results: Sequence[str]) -> str:
    recipe, clip, runs = model.recipe, model.recipe.clip, model.runs
    checkpoint = recipe.backbone.checkpoint
    checkpoint = PurePath(checkpoint).name if PurePath(checkpoint).is_absolute() else checkpoint
    classes = ", ".join(f"{len(names):,} {field}s" for field, names in model.space.names.items())
    trained = max(int(run.classes.counts["action"].sum()) for run in runs)
    facts = {
        "Input": f"{clip.frames} frames at {clip.fps:g} fps and {clip.resolution} px",
        "Anticipates": f"the action that starts {clip.gap:g} s after the last frame",
        "Classes": f"{classes}, learnt from {trained:,} actions",
        "Backbone": f"{_code(checkpoint)}, which is not in this folder",
        "Probes": str(sum(len(run.replicas) * len(run.epochs) for run in runs)),
        "History": "used" if any(run.recognises for run in runs) else "not used",
    }
    limit = 'It answers "if an action starts now, which?", also when none is about to. '
    if model.continuous_run:
        facts["Continuous"] = "it tells what is under way, what comes next and when, with alerts"
        limit = "Its probabilities and its rate of false alarms were fitted on held-out videos. "
    if modules := sorted({run.recipe.probe.module for run in runs} - {""}):
        facts["Needs"] = f"{', '.join(map(_code, modules))} to be installed. Its code is not here"
    sections = [
        "# An action anticipation model",
        byline,
        "\n".join(f"- **{name}:** {value}" for name, value in facts.items()),
        "```sh\ntapjepa predict VIDEO --every 1 --model THIS_FOLDER\n```",
        "## Results",
        *results,
        "## Limits",
        f"{limit}The results are for videos like those that it was trained on. The licences of "
        "the backbone and of the training data may limit its use.",
    ]
    return "\n\n".join(sections) + "\n"


def _code(text: str) -> str:
    """Text that Markdown shows as it is."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"
