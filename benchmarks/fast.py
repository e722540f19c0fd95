"""From transformers' tokens for the paper to `fast`'s, a cause at a time, with the real ViT-L."""

from benchmarks.harness import Row, Setup
from benchmarks.real_backbone import PAPER, our_timer, peer_timer, precisions, tflop
from tapjepa.core.recipe_files import load_recipe

STEPS = {
    "Our code, on the same work": [],
    "A lower resolution": ["clip.resolution"],
    "No predictor, and fewer blocks": ["backbone.predictor", "backbone.depth"],
    "int8 products, and fewer bits": ["backbone.products", "cache.bits"],
}


def measure(setup: Setup) -> list[Row]:
    fast, rows = load_recipe("fast").flat(), []
    for precision in precisions(setup):
        recipe = PAPER.updated({"backbone.precision": precision})
        peer = before = peer_timer(setup, recipe)()
        rows.append(
            {"precision": precision, "step": "transformers", "TFLOP": tflop(recipe), "s": peer}
        )
        for step, keys in STEPS.items():
            recipe = recipe.updated({key: fast[key] for key in keys})
            seconds = our_timer(setup, recipe)()
            row = {"precision": precision, "step": step, "TFLOP": tflop(recipe), "s": seconds}
            rows.append(row | {"gain": before / seconds, "gain so far": peer / seconds})
            before = seconds
    return rows
