"""`tapjepa extract` from 1080p video to the store: its rate, and its memory on longer videos."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks.backbone import ARCHITECTURES, PAPER, Shape, our_rate, random_checkpoint
from benchmarks.footage import action_starts, looped_video
from benchmarks.harness import Row, Setup
from tapjepa.demo.dataset import write_csv
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.cost import batch_clips

TINY = Architecture(Stack(32, 64, 1, 1), Stack(24, 48, 1, 1), False, False, 1, 32)
TINY_HEADS = ["backbone.heads=1", "backbone.predictor_heads=1"]


def save_checkpoint(architecture: Architecture, path: Path) -> Path:
    content = {"encoder": {}, "predictor": {}}
    for name, tensor in random_checkpoint(architecture).tensors.items():
        network, _, rest = name.partition(".")
        content[network][rest] = tensor
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"target_encoder": content["encoder"], "predictor": content["predictor"]}, path)
    return path


def extract(
    setup: Setup, architecture: Architecture, seconds: int, sets: list[str]
) -> tuple[list[float], float, float]:
    """When each clip was stored, and the peak GB of the main process and of any one worker."""
    video = looped_video(setup, seconds)
    with tempfile.TemporaryDirectory(dir=setup.scratch) as name:
        folder = Path(name)
        rows = [[f"a{s}", "loop", f"0:{s // 60}:{s % 60}", 0, 0] for s in action_starts(seconds)]
        write_csv(
            folder, "train", "narration_id,video_id,start_timestamp,verb_class,noun_class", rows
        )
        sets = [*sets, f"backbone.checkpoint={save_checkpoint(architecture, folder / 'random.pt')}"]
        arguments = [f"--data={video.parent}", f"--annotations={folder}", f"--work={folder}/work"]
        arguments += [f"--device={setup.device_name}", *(f"--set={setting}" for setting in sets)]
        job = psutil.Popen([sys.executable, "-m", "tapjepa", "extract", *arguments])
        main = worker = 0
        while job.poll() is None:
            with suppress(psutil.Error):
                main = max(main, job.memory_info().rss)
                decoders = [child for child in job.children() if "serve" in str(child.cmdline())]
                worker = max([worker, *(decoder.memory_info().rss for decoder in decoders)])
            time.sleep(0.1)
        if job.returncode:
            raise subprocess.CalledProcessError(job.returncode, arguments)
        stored = sorted(path.stat().st_mtime for path in folder.rglob("c.*.0"))
    return stored, main / 1e9, worker / 1e9


def measure(setup: Setup) -> list[Row]:
    shape, seconds = (PAPER, 600) if setup.on_gpu else (Shape("ViT-L", 8, 256), 30)
    sets = [f"clip.frames={shape.frames}", f"clip.resolution={shape.resolution}"]
    stored, *_ = extract(setup, ARCHITECTURES[shape.model], seconds, sets)
    # The first batches pay for start-up, and the last is stored without waiting for another.
    batch = batch_clips(shape.layout, setup.device.type)
    steady = stored[2 * batch : -2 * batch]
    rate = (len(steady) - 1) / (steady[-1] - steady[0])
    rows = [
        {
            "run": str(shape),
            "clips/s": rate,
            "share of the backbone's rate": f"{rate / our_rate(setup, shape):.0%}",
        }
    ]
    for seconds in (30, 300):
        _, main, worker = extract(setup, TINY, seconds, TINY_HEADS)
        name = f"a tiny backbone, 32 frames, 384 px, {seconds} s of video"
        rows.append({"run": name, "main GB": round(main, 2), "worker GB": round(worker, 2)})
    return rows
