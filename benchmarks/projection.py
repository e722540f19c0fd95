"""The whole job at ViT-G/384: counted FLOPs and bytes, and on a GPU the PROJECTED hours."""

import gc
from functools import partial

import torch

from benchmarks.backbone import ARCHITECTURES, PAPER, peer_timer, random_checkpoint
from benchmarks.harness import Row, Setup
from benchmarks.training import WIDTH, per_clip, plain_flops, plain_timer, stepper_of
from tapjepa.commands.check.job_cost import JobCost
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.request import Request
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.backbone.tokenizer import Tokenizer, clips_per_second
from tapjepa.extract.plan import Plan
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.timing import random_batch, seconds_of

REPLICAS = 8


def start_afresh() -> None:
    """Forget the compiled graphs and the peak of memory, as a new command would."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def timed_extraction(setup: Setup, cost: JobCost) -> Row:
    start_afresh()
    checkpoint = random_checkpoint(ARCHITECTURES["ViT-G"])
    backbone = Backbone(checkpoint, cost.recipe.backbone, setup.device)
    rate = clips_per_second(Tokenizer(backbone, cost.shape.stored, cost.recipe.window), batches=4)
    return {
        "extraction, clips/s": rate,
        "extraction, hours": cost.extracted_clips / rate / 3600,
        "extraction, peak GB": torch.cuda.max_memory_reserved() / 1e9,
        "as `check` plans": cost.extraction_bytes / 1e9,
    }


def timed_training(setup: Setup, cost: JobCost) -> Row:
    """All the replicas on one micro-batch, from records on the device."""
    start_afresh()
    runner = ProbeRunner(cost.shape, setup.device)
    stepper, replicas = stepper_of(runner), [Replica(n, runner) for n in range(REPLICAS)]
    clips, probes = stepper.micro.clips, [replica.probe for replica in replicas]
    batch = random_batch(cost.shape, clips, setup.device)
    step = partial(stepper.step, replicas, batch, 0.0)
    seconds_of(step, setup.device, repeats=1)
    training = per_clip(step, lambda: [r.update(0.0) for r in replicas], clips, setup.device)
    scoring = seconds_of(lambda: runner.score(probes, batch.records, clips), setup.device) / clips
    return {
        "training, clips/s": 1 / training,
        "scoring, clips/s": 1 / scoring,
        "training, hours": (cost.trained_clips * training + cost.scored_clips * scoring) / 3600,
        "training, peak GB": torch.cuda.max_memory_reserved() / 1e9,
        "clips at once": clips,
    }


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
        rows[0]["extraction, hours"] = trained / peer_timer(setup, PAPER)() / 3600
        seconds = plain_timer(setup, "full", checkpoints=True)()
        rows[0]["training, hours"] = trained * REPLICAS * seconds / 3600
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
            row |= timed_extraction(setup, cost) | timed_training(setup, cost)
        rows.append(row)
    return rows
