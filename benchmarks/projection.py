"""The whole job at ViT-G/384: counted FLOPs and bytes, and on a GPU the PROJECTED hours."""

from benchmarks.backbone import PAPER, our_rate, peer_rate
from benchmarks.harness import Row, Setup
from benchmarks.training import WIDTH, our_seconds, plain_flops, plain_seconds
from tapjepa.commands.check.job_cost import JobCost
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.request import Request
from tapjepa.extract.plan import Plan

REPLICAS = 8


def measure(setup: Setup) -> list[Row]:
    annotations = read_annotations(setup.shared("data/annotations"))
    plans = {
        name: Plan.of(setup.scratch / "nowhere", Request(load_recipe(name), annotations), WIDTH)
        for name in ("full", "compact", "light", "fast")
    }
    costs = {name: JobCost.of(plan) for name, plan in plans.items()}
    # Meta's loop is charged for its training clips alone, and for none of its scoring.
    trained = costs["full"].trained_clips
    backbone = trained * PAPER.flops
    probes = trained * REPLICAS * plain_flops(setup, "full", checkpoints=True)
    rows = [
        {"job": "Meta's loop", "backbone, EFLOP": backbone / 1e18, "probes, EFLOP": probes / 1e18}
    ]
    if setup.on_gpu:
        seconds = trained * (
            1 / peer_rate(setup, PAPER) + REPLICAS * plain_seconds(setup, "full")[0]
        )
        rows[0]["projected hours"] = seconds / 3600
    for name, cost in costs.items():
        row = {
            "job": f"`{name}`",
            "backbone, EFLOP": cost.extraction_flops / 1e18,
            "probes, EFLOP": cost.training_flops / 1e18,
            "times fewer": round(
                (backbone + probes) / (cost.extraction_flops + cost.training_flops), 1
            ),
            "store, TB": plans[name].needed_bytes / 1e12,
        }
        if setup.on_gpu:
            training, scoring = our_seconds(setup, name)
            seconds = REPLICAS * (cost.trained_clips * training + cost.scored_clips * scoring)
            clips_like_the_papers = cost.extraction_flops / PAPER.flops
            row["projected hours"] = (
                seconds + clips_like_the_papers / our_rate(setup, PAPER)
            ) / 3600
        rows.append(row)
    return rows
