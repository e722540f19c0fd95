"""PROJECTED device-hours of the 20-epoch job at ViT-G/384, from rates measured in this run."""

from benchmarks.backbone import PAPER, our_rate, peer_rate
from benchmarks.harness import Row, Setup
from benchmarks.training import our_seconds, plain_seconds

EPOCHS, REPLICAS, DRAWS = 20, 8, 4
TRAIN, VALIDATION, TEST = 67_217, 9_668, 13_092
HELD_OUT = round(0.15 * VALIDATION)


def hours(backbone_clips: int, backbone_rate: float, probe_seconds: tuple[float, float]) -> float:
    training, scoring = probe_seconds
    epoch = (TRAIN + VALIDATION - HELD_OUT) * training + (HELD_OUT + TEST) * scoring
    return (backbone_clips / backbone_rate + EPOCHS * REPLICAS * epoch) / 3600


def measure(setup: Setup) -> list[Row]:
    # The baseline is spared the backbone on the test clips in all but the 9 fused epochs.
    every_epoch = EPOCHS * (TRAIN + VALIDATION) + 9 * TEST
    once = DRAWS * (TRAIN + VALIDATION) + VALIDATION + TEST
    baseline = hours(every_epoch, peer_rate(setup, PAPER), plain_seconds(setup, "full"))
    jobs = {"baseline: the backbone in every epoch": (baseline, peer_rate(setup, PAPER))}
    for name in ("full", "compact"):
        rate = our_rate(setup, PAPER)
        jobs[name] = hours(once, rate, our_seconds(setup, name)), rate
    return [
        {
            "job": name,
            "backbone, s a clip": 1 / rate,
            "projected hours": total,
            "baseline / this": round(baseline / total, 1),
        }
        for name, (total, rate) in jobs.items()
    ]
