"""A run's folder: its settings and classes, and each replica's scores, probes and metrics."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Actions, Ints
from tapjepa.core.data.classes import Classes
from tapjepa.core.errors import StoreError, first_few
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.work import FORMAT, Work, require_format
from tapjepa.core.system.files import read_json, replacing, write_bytes, write_json

Logits = NDArray[np.float16]
"""[clip, verbs + nouns + actions]. The row of an action that has no clip is NaN."""
Part = Literal["holdout", "test"]
Log = Literal["steps", "epochs"]


def probe_path(folder: Path, replica: int, epoch: int) -> Path:
    """Within a run's folder or an exported model's."""
    return folder / f"replica{replica}" / f"epoch{epoch}.safetensors"


@dataclass(frozen=True)
class Run:
    work: Work
    name: str
    recipe: Recipe
    classes: Classes
    holdout_rows: Ints
    trained_on_validation: bool
    left_out_videos: frozenset[str]
    """Those that were skipped when training began. They stay out, even if extracted later."""

    @property
    def folder(self) -> Path:
        return self.work.run_folder(self.name)

    @staticmethod
    def exists(work: Work, name: str) -> bool:
        return (work.run_folder(name) / "run.json").exists()

    @classmethod
    def open(cls, work: Work, name: str) -> Self:
        if not cls.exists(work, name):
            others = first_few(sorted(p.parent.name for p in work.root.glob("runs/*/run.json")))
            advice = f"It has {others}." if others else "Run `make train-probes` first."
            raise StoreError(f"{work.root} has no run named {name}. {advice}")
        stored = read_json(work.run_folder(name) / "run.json")
        require_format(stored, work.run_folder(name))
        if stored["labels"] != work.annotations.label_digest():
            raise StoreError(
                f"The labels in {work.root} have changed since run {name} was trained. Train a new "
                "run, or run `make extract` with the earlier annotations to use this one."
            )
        return cls(
            work,
            name,
            Recipe.model_validate(stored["recipe"]),
            Classes.from_json(stored["classes"]),
            np.array(stored["holdout_rows"], np.int64),
            stored["trained_on_validation"],
            frozenset(stored["left_out_videos"]),
        )

    def save(self) -> None:
        stored = {
            "format": FORMAT,
            "recipe": self.recipe.model_dump(mode="json"),
            "labels": self.work.annotations.label_digest(),
            "left_out_videos": sorted(self.left_out_videos),
            "trained_on_validation": self.trained_on_validation,
            "holdout_rows": self.holdout_rows.tolist(),
            "classes": self.classes.to_json(),
        }
        write_json(self.folder / "run.json", stored, indent=False)

    @property
    def kept_epochs(self) -> range:
        """The epochs whose probes are saved."""
        return self.recipe.fusion.epochs(self.recipe.train.epochs)

    def actions(self, part: Part) -> Actions:
        if part == "test":
            return self.work.annotations.split("test")
        return self.work.annotations.split("validation").take(self.holdout_rows)

    def replica_folder(self, replica: int) -> Path:
        return self.folder / f"replica{replica}"

    def scores_path(self, replica: int, epoch: int, part: Part) -> Path:
        return self.replica_folder(replica) / f"epoch{epoch}.{part}.npy"

    def write_scores(self, replica: int, epoch: int, part: Part, logits: Logits) -> None:
        with replacing(self.scores_path(replica, epoch, part)) as file:
            header = np.lib.format.header_data_from_array_1_0(logits)
            np.lib.format.write_array_header_1_0(file, header)
            # np.save would hide the cause of a failed write.
            file.write(logits.ravel().data)

    def scores(self, replica: int, epoch: int, part: Part) -> Logits:
        """Mapped, not read."""
        path = self.scores_path(replica, epoch, part)
        try:
            logits: Logits = np.load(path, mmap_mode="r")
        except (FileNotFoundError, EOFError, ValueError):
            raise StoreError(
                f"{path} is missing or cut short. `make train-probes` scores again from the kept "
                f"probes, which are those from epoch {self.kept_epochs[0]} on."
            ) from None
        return logits

    def write_log(self, replica: int, log: Log, lines: list[dict[str, Any]]) -> None:
        text = b"".join(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in lines)
        write_bytes(self.replica_folder(replica) / f"{log}.jsonl", text)

    def log(self, replica: int, log: Log) -> list[dict[str, Any]]:
        path = self.replica_folder(replica) / f"{log}.jsonl"
        return list(map(orjson.loads, path.read_bytes().splitlines())) if path.exists() else []

    def end_replica(self, replica: int, epoch: int, diverged: bool) -> None:
        outcome = {"epoch": epoch, "diverged": diverged}
        write_json(self.replica_folder(replica) / "outcome.json", outcome)

    def status(self, replica: int) -> Literal["unfinished", "diverged", "finished"]:
        if not (path := self.replica_folder(replica) / "outcome.json").exists():
            return "unfinished"
        return "diverged" if read_json(path)["diverged"] else "finished"

    def diverged_replicas(self) -> list[int]:
        return [i for i in range(self.recipe.probe.replicas) if self.status(i) == "diverged"]

    def sound_replicas(self) -> list[int]:
        """The replicas that can be fused, once training is over."""
        statuses = [self.status(replica) for replica in range(self.recipe.probe.replicas)]
        if unfinished := [i for i, status in enumerate(statuses) if status == "unfinished"]:
            raise StoreError(
                f"Run {self.name} has not finished replicas {first_few(unfinished, most=8)}. "
                "Run `make train-probes` again."
            )
        if "finished" not in statuses:
            raise StoreError(
                f"Every replica of run {self.name} diverged. Train a new run with a lower "
                "train.learning_rate."
            )
        return [i for i, status in enumerate(statuses) if status == "finished"]
