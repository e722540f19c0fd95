"""One replica's folder: its probes, scores, logs and outcome, and their checksums."""

import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from tapjepa.core.arrays import Ints, Logits
from tapjepa.core.data.labels import FieldName
from tapjepa.core.errors import DamageError
from tapjepa.core.store import old_formats
from tapjepa.core.store.documents import Content, Document
from tapjepa.core.store.lineage import Facts, Standing, Verdict, judge_overlap
from tapjepa.core.system.files import checksum, file_checksum, replacing, write_bytes

TRAIN_ANEW = "Delete that replica's folder, and `tapjepa train-probes` trains it anew."

Status = Literal["unfinished", "diverged", "finished"]


class StepEntry(BaseModel):
    """A line of steps.jsonl. A figure that was not finite is None."""

    step: int
    rate: float
    loss: float | None
    gradient_norm: float | None

    @property
    def skipped(self) -> bool:
        """Whether the step left the weights alone, because its gradient was not finite."""
        return self.gradient_norm is None or not np.isfinite(self.gradient_norm)


class EpochEntry(BaseModel):
    """A line of epochs.jsonl. The held-out figures are in percent."""

    epoch: int
    loss: float | None
    seconds: float
    waited_seconds: float
    skipped_steps: int = 0
    mt5r: dict[FieldName, float | None] = {}
    top1: dict[FieldName, float | None] = {}


LOG_NAMES = {StepEntry: "steps.jsonl", EpochEntry: "epochs.jsonl"}


class Outcome(Document, frozen=True):
    """outcome.json: how a replica's training ended."""

    if_lost: ClassVar[str] = TRAIN_ANEW

    epoch: int
    diverged: bool


class Ledger(Document, frozen=True):
    """files.json: the probes and scores that count. A file that it does not list is ignored."""

    if_lost: ClassVar[str] = TRAIN_ANEW

    checksums: dict[str, int | None]
    """Each file's checksum, or None for a file that is older than checksums."""
    scored_from: dict[str, Facts]
    """The origin of each part's scores."""
    trained_from: Facts = Field(default_factory=dict)
    """The run's origin and settings, and the replica's number in it."""


@dataclass(frozen=True)
class ScoreFile:
    """Logits [row, class] in a file whose checksum was right."""

    path: Path
    dtype: np.dtype[np.floating]
    shape: tuple[int, ...]
    offset: int

    def read(self, rows: Ints) -> Logits:
        """The logits of some rows. Each stretch of consecutive rows is one read."""
        logits = np.empty((len(rows), self.shape[1]), self.dtype)
        breaks = [0, *(np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1).tolist(), len(rows)]
        with self.path.open("rb", buffering=0) as file:
            for start, stop in pairwise(breaks if len(rows) else []):
                file.seek(self.offset + int(rows[start]) * self.shape[1] * self.dtype.itemsize)
                file.readinto(logits[start:stop].data)
        return logits


def probe_name(epoch: int) -> str:
    """The name of an epoch's probe, in a run or in an exported model."""
    return f"epoch{epoch}.safetensors"


def scores_name(epoch: int, part: str) -> str:
    """The name of an epoch's scores for one part."""
    return f"epoch{epoch}.{part}.npy"


class ReplicaFolder:
    """The files of one replica, which must have been trained from `origin`.

    For a run that predates ledgers, `unlisted` makes a ledger's content from the folder.
    """

    def __init__(
        self, path: Path, origin: Facts, unlisted: Callable[[Path], Content] | None = None
    ) -> None:
        self.path, self._origin, self._unlisted = path, origin, unlisted
        self.state_path = path / "state.pt"
        run = path.parents[1] if origin.get("train.folds") else path.parent
        self._train_again = f"`tapjepa train-probes --run {run.name}`"

    @cached_property
    def ledger(self) -> Ledger:
        """The ledger, with the changes that `commit` has yet to write."""
        if Ledger.was_written(self.path / "files.json"):
            ledger = Ledger.read(self.path / "files.json")
        elif self._unlisted:
            ledger = Ledger.model_validate(self._unlisted(self.path))
        else:
            ledger = Ledger(checksums={}, scored_from={})
        changes = judge_overlap(ledger.trained_from, self._origin).changes
        if ledger.trained_from and changes:
            raise DamageError(f"{self.path} is of another run: {changes[0]}. {TRAIN_ANEW}")
        return ledger.model_copy(update={"trained_from": self._origin})

    def commit(self) -> None:
        """Write the ledger, so that the files written since the last commit count."""
        for name, known in self.ledger.checksums.items():
            if known is None:
                self.ledger.checksums[name] = file_checksum(self.path / name)
        self.ledger.write(self.path / "files.json")

    def outcome(self) -> Outcome | None:
        """How training ended, or None if it has not."""
        path = self.path / "outcome.json"
        return Outcome.read(path, old_formats.outcome) if Outcome.was_written(path) else None

    def status(self) -> Status:
        """Whether training is over, and how it went."""
        if not (outcome := self.outcome()):
            return "unfinished"
        return "diverged" if outcome.diverged else "finished"

    def end(self, epoch: int, diverged: bool) -> None:
        """Mark training as over."""
        Outcome(epoch=epoch, diverged=diverged).write(self.path / "outcome.json")
        self.state_path.unlink(missing_ok=True)

    def is_intact(self, name: str) -> bool:
        """Whether a file is listed, there, and as it was written."""
        if name not in self.ledger.checksums or not (self.path / name).exists():
            return False
        known = self.ledger.checksums[name]
        return known is None or known == file_checksum(self.path / name)

    def keeps_probe(self, epoch: int) -> bool:
        """Whether an epoch's probe was saved."""
        return probe_name(epoch) in self.ledger.checksums

    def write_probe(self, epoch: int, data: bytes) -> None:
        """Save an epoch's probe."""
        write_bytes(self.path / probe_name(epoch), data)
        self.ledger.checksums[probe_name(epoch)] = checksum(data)

    def checked_probe(self, epoch: int) -> Path:
        """The file of an epoch's probe, once its checksum is seen to be right."""
        path = self.path / probe_name(epoch)
        if not self.keeps_probe(epoch):
            raise DamageError(
                f"{path} was not kept. A run keeps only the probes of the epochs that it was set "
                "to fuse: raise fusion.first_epoch, or train a new run."
            )
        if not self.is_intact(path.name):
            raise DamageError(self.damage_to(path.name))
        return path

    def damage_to(self, name: str) -> str:
        """What to say of a listed file that is not intact."""
        problem = f"{self.path / name} is missing or damaged."
        epoch = int(re.findall(r"\d+", name)[0])
        if not name.endswith(".npy"):
            return f"{problem} {TRAIN_ANEW}"
        if self.keeps_probe(epoch):
            return f"{problem} {self._train_again} scores again."
        return f"{problem} Its probe was not kept, so make the run anew."

    def write_scores(self, epoch: int, part: str, logits: Logits, origin: Facts) -> None:
        """Save an epoch's scores for a part.

        If the part's earlier scores had another origin, they are dropped from the ledger.
        """
        ledger, name = self.ledger, scores_name(epoch, part)
        if ledger.scored_from.get(part) != origin:
            for old in [old for old in ledger.checksums if old.endswith(f".{part}.npy")]:
                del ledger.checksums[old]
            ledger.scored_from[part] = origin
        with replacing(self.path / name) as file:
            header = np.lib.format.header_data_from_array_1_0(logits)
            np.lib.format.write_array_header_1_0(file, header)
            # np.save would hide the cause of a failed write.
            file.write(logits.ravel().data)
        ledger.checksums[name] = file_checksum(self.path / name)

    def judge_scores(self, epoch: int, part: str, now: Facts, read: bool = True) -> Verdict:
        """The standing of an epoch's scores. Without `read`, damage goes unnoticed."""
        name, renewable = scores_name(epoch, part), self.keeps_probe(epoch)
        verdict = judge_overlap(self.ledger.scored_from.get(part, {}), now, renewable)
        if not verdict.is_current:
            return verdict
        standing = Standing.OUTDATED if renewable else Standing.REFUSED
        if name not in self.ledger.checksums:
            return Verdict(standing, ["they have not been made, or not from today's clips"])
        if read and not self.is_intact(name):
            return Verdict(standing, ["the file is missing or damaged"])
        return verdict

    def scores(self, epoch: int, part: str, now: Facts) -> ScoreFile:
        """An epoch's scores, if they are current and intact."""
        path, verdict = self.path / scores_name(epoch, part), self.judge_scores(epoch, part, now)
        advice = f"Run {self._train_again} to score again."
        if verdict.standing is Standing.REFUSED:
            advice = (
                f"Epoch {epoch}'s probe was not kept, so it cannot score again. Raise "
                "fusion.first_epoch, or make a new run."
            )
        verdict.require_current(f"The scores in {path} cannot be used", advice)
        mapped = np.load(path, mmap_mode="r")
        return ScoreFile(path, mapped.dtype, mapped.shape, mapped.offset)

    def require_intact_state(self) -> None:
        """Check the checkpoint's checksums, which torch writes but does not check itself."""
        try:
            with zipfile.ZipFile(self.state_path) as archive:
                intact = archive.testzip() is None
        except Exception:  # A flipped bit in a zip's index can raise nearly anything.
            intact = False
        if not intact:
            raise self.damaged_state()

    def damaged_state(self) -> DamageError:
        """The error for a state that cannot be resumed from."""
        return DamageError(f"{self.state_path} is damaged. Delete it to train that replica anew.")

    def write_log[Entry: (StepEntry, EpochEntry)](
        self, kind: type[Entry], entries: Iterable[Entry]
    ) -> None:
        """Replace one of the two logs."""
        text = "".join(f"{entry.model_dump_json()}\n" for entry in entries)
        write_bytes(self.path / LOG_NAMES[kind], text.encode())

    def log[Entry: (StepEntry, EpochEntry)](self, kind: type[Entry]) -> list[Entry]:
        """The entries of one of the two logs."""
        path = self.path / LOG_NAMES[kind]
        lines = path.read_bytes().splitlines() if path.exists() else []
        try:
            return list(map(kind.model_validate_json, lines))
        except ValidationError:
            raise DamageError(f"{path} is damaged. Delete it: no result depends on it.") from None
