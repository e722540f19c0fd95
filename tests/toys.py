"""A tiny dataset and a tiny checkpoint, and ways to run commands on them."""

import io
import json
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from typer.main import get_command

import tapjepa
from tapjepa.commands.cli import app
from tests.videos import numbered, steady, write_video

COMMANDS = get_command(app)
VIDEOS = {
    "train": ["P01_101", "P01_102", "P02_01"],
    "validation": ["P01_103", "P02_02", "P03_01"],
    "test": ["P04_101"],
}
STARTS = (0.2, 1.0, 2.26, 3.5)
SECONDS = 4
SETTINGS = [
    *("backbone.heads=2", "backbone.predictor_heads=2", "backbone.precision=fp32"),
    *("clip.frames=4", "clip.resolution=32", "cache.draws=2"),
    *("probe.replicas=2", "probe.heads=2", "probe.blocks=2"),
    *("train.epochs=3", "train.batch_clips=5", "train.learning_rate=3e-3"),
]


def cli(*arguments):
    COMMANDS([str(argument) for argument in arguments], standalone_mode=False)


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        cli(*arguments)
    return out.getvalue()


def printed_json(*arguments):
    return json.loads(printed(*arguments, "--json"))


def flip_a_bit(path, place=0.5, bit=2):
    content = bytearray(path.read_bytes())
    content[int(len(content) * place)] ^= 1 << bit
    path.write_bytes(content)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def command(*arguments, processes=1):
    launcher = [
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={processes}",
        "-m",
        "--",
    ]
    return [sys.executable, "-m", *launcher * (processes > 1), "tapjepa", *map(str, arguments)]


def spawn(*arguments, processes=1, **options):
    line = command(*arguments, processes=processes)
    return subprocess.run(line, capture_output=True, text=True, timeout=600, **options)


def sets(*assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


@dataclass(frozen=True)
class Toy:
    data: Path
    work: Path
    checkpoint: Path
    settings: tuple[str, ...] = ()
    annotations_name: str = "annotations"

    @property
    def annotations(self):
        return self.data / self.annotations_name

    def video(self, name):
        if not name.startswith("P0"):
            return self.data / f"{name}.mp4"
        return self.data / name[:3] / "videos" / f"{name}.MP4"

    def extract(self, *changes, verb="extract"):
        folders = ["--data", self.data, "--annotations", self.annotations, "--work", self.work]
        settings = sets(
            f"backbone.checkpoint={self.checkpoint}", *SETTINGS, *self.settings, *changes
        )
        return [verb, *folders, *settings, "--device", "cpu"]

    def train(self, *changes):
        return ["train-probes", "--work", self.work, "--device", "cpu", *sets(*changes)]

    def submit(self, *arguments):
        out = self.work.parent / "out.zip"
        cli("submission", "--work", self.work, "--out", out, *arguments)
        return read_zip(out)

    def compare(self, *arguments):
        return printed_json("compare", "--work", self.work, *arguments)

    def top1(self, *arguments):
        """Of the action, for each row of a comparison."""
        return [row["metrics"]["action"]["top1"] for row in self.compare(*arguments)]

    def verify(self, *arguments):
        cli("verify", "--work", self.work, *arguments)

    def edit(self, name, old, new):
        path = self.annotations / f"EPIC_100_{name}.csv"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def chunks(self):
        store = self.work / "tokens.zarr"
        return {str(path.relative_to(store)): path.read_bytes() for path in store.rglob("c.*.0")}

    def scores(self, run="default"):
        folder = self.work / "runs" / run
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.npy")}


def tokens_of(toy):
    """The tokens of every row in the plain view and in each draw, as users read them."""
    tokens = {}
    for view in printed_json("status", "--work", toy.work)["store"]["views"]:
        if view["view"].startswith(("evaluation", "draw")):
            draw = int(view["view"][4:]) if view["view"].startswith("draw") else None
            reader = tapjepa.open_tokens(toy.work, view["split"])
            for name in reader.narration_ids:
                clip = reader.read(name, draw)
                tokens[view["split"], name, draw] = np.vstack([clip.encoder, clip.predictor])
    return tokens


def assert_has_clean_tokens(toy, *settings):
    clean = replace(toy, work=toy.work.with_name("clean"))
    shutil.rmtree(clean.work, ignore_errors=True)
    cli(*clean.extract(*settings))
    ours, theirs = tokens_of(toy), tokens_of(clean)
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not np.array_equal(ours[key], theirs[key])] == []
    return clean


def read_with_plain_zarr(toy, split, name):
    """The variables that the manual's lines leave."""
    page = (Path(__file__).parents[1] / "docs/stores.md").read_text()
    lines = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    lines = lines.replace("work/", f"{toy.work}/").replace('"validation"', repr(split))
    exec(lines.replace('"P01_127_3"', repr(name)), variables := {})
    return variables


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["test.json"]
        return json.loads(archive.read("test.json"))


def make_dataset(folder):
    (annotations := folder / "annotations").mkdir(parents=True)
    rng, info = np.random.default_rng(0), ["video_id,duration,fps,resolution"]
    for split, videos in VIDEOS.items():
        lines = ["narration_id,participant_id,video_id,start_timestamp,stop_timestamp,start_frame"]
        lines[0] += "" if split == "test" else ",verb_class,noun_class"
        for video in videos:
            picture = partial(numbered, tint=int(rng.integers(1000)))
            write_video(
                folder / video[:3] / "videos" / f"{video}.MP4", steady(25, SECONDS), picture=picture
            )
            info.append(f"{video},{SECONDS},25,96x64")
            for index, start in enumerate(STARTS):
                frame = round(start * (50 if len(video) == 7 else 60))
                line = (
                    f"{video}_{index},{video[:3]},{video},00:00:{start:05.2f},00:00:03.90,{frame}"
                )
                labels = "" if split == "test" else f",{rng.integers(7)},{rng.integers(9)}"
                lines.append(line + labels)
        name = "test_timestamps" if split == "test" else split
        (annotations / f"EPIC_100_{name}.csv").write_text("\n".join(lines) + "\n")
    others = {
        "video_info": "\n".join(info),
        "tail_verbs": "verb\n4\n5\n6",
        "tail_nouns": "noun\n7\n8",
        "unseen_participant_ids_validation": "participant_id\nP03",
    }
    for name, text in others.items():
        (annotations / f"EPIC_100_{name}.csv").write_text(text + "\n")
    return folder


def make_checkpoint(path, seed=0, change=lambda encoder, predictor: None):
    """A V-JEPA 2 model in Meta's format, with 2 heads in both networks."""
    generator = torch.Generator().manual_seed(seed)

    def layer(name, *shape):
        weight = torch.randn(shape, generator=generator) / np.prod(shape[1:]) ** 0.5
        bias = 0.1 * torch.randn(shape[0], generator=generator)
        return {f"{name}.weight": weight if shape[1:] else 1 + weight / 10, f"{name}.bias": bias}

    def blocks(name, width, depth):
        shapes = {"norm1": (), "attn.qkv": (3, 1), "attn.proj": (1, 1), "norm2": ()}
        shapes |= {"mlp.fc1": (2, 1), "mlp.fc2": (1, 2)}
        tensors = {}
        for index in range(depth):
            for part, sizes in shapes.items():
                tensors |= layer(f"{name}.{index}.{part}", *(width * n for n in sizes or (1,)))
        return tensors

    encoder = (
        layer("patch_embed.proj", 32, 3, 2, 16, 16) | blocks("blocks", 32, 2) | layer("norm", 32)
    )
    predictor = layer("predictor_embed", 24, 32) | blocks("predictor_blocks", 24, 3)
    predictor |= layer("predictor_norm", 24) | layer("predictor_proj", 32, 24)
    predictor |= {f"mask_tokens.{i}": torch.randn(1, 1, 24, generator=generator) for i in range(3)}
    change(encoder, predictor)
    torch.save({"target_encoder": encoder, "predictor": predictor}, path)
    return path
