"""int8 products against transformers, at equal shape and depth, with the real ViT-L's encoder."""

from statistics import median

from benchmarks.harness import Row, Setup, in_turn, ratio_range
from benchmarks.real_backbone import PAPER, our_timer, peer_timer, precisions

ENCODER = PAPER.updated({"backbone.predictor": False, "clip.resolution": 128})


def measure(setup: Setup) -> list[Row]:
    rows = []
    for precision in precisions(setup):
        for frames in (8, 32):
            recipe = ENCODER.updated({"backbone.precision": precision, "clip.frames": frames})
            seconds = in_turn(
                {
                    "peer": peer_timer(setup, recipe),
                    "float": our_timer(setup, recipe),
                    "int8": our_timer(setup, recipe.updated({"backbone.products": "int8"})),
                }
            )
            rows.append(
                {"precision": precision, "frames": frames}
                | {f"{name}, s": median(some) for name, some in seconds.items()}
                | {
                    f"{name} / int8": ratio_range(seconds[name], seconds["int8"])
                    for name in ("peer", "float")
                }
            )
    return rows
