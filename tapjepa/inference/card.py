"""The short model card of an exported folder."""

import re
from importlib.metadata import version
from pathlib import PurePath

from tapjepa.fuse.summary import Summary
from tapjepa.inference.saved import ModelDocument

CARD_NAME = "README.md"


def model_card(model: ModelDocument, summary: Summary, cost: str | None) -> str:
    """What the model is, how well it did, and how to use it, in Markdown."""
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
    if modules := sorted({run.recipe.probe.module for run in runs} - {""}):
        facts["Needs"] = f"{', '.join(map(_code, modules))} to be installed. Its code is not here"
    sections = [
        "# An action anticipation model",
        f"Exported by TAP-JEPA {version('tapjepa')}.",
        "\n".join(f"- **{name}:** {value}" for name, value in facts.items()),
        "```sh\ntapjepa predict VIDEO --every 1 --model THIS_FOLDER\n```",
        "## Results",
        *(f"```\n{table}\n```" for table in (str(summary), cost) if table),
        "## Limits",
        "It answers with one of its classes at any time, also when no action is about to start. "
        "The results are for videos like those that it was trained on. The licences of the "
        "backbone and of the training data may limit its use.",
    ]
    return "\n\n".join(sections) + "\n"


def _code(text: str) -> str:
    """Text that Markdown shows as it is."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"
