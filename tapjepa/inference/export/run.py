"""Writing fused runs as one folder that needs no work folder."""

import io
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.system.files import checksum, file_checksum, replacing
from tapjepa.fuse.continuous.routine import routines_bytes
from tapjepa.fuse.figures.summary import Summary
from tapjepa.fuse.fusion import Fusion
from tapjepa.inference.export.card import CARD_NAME, model_card
from tapjepa.inference.export.saved_model import HISTORY_NAME, ROUTINES_NAME, SavedModel
from tapjepa.inference.export.slimming import Slimmer


def export(
    fusion: Fusion, out: Path, average: bool, replicas: Sequence[int] | None, device: str
) -> str | None:
    """Write the model. If it is slimmer than the fusion, return what that costs on the hold-out."""
    if (out / "run.json").exists():
        raise TapJepaError(f"{out} is a run's folder. Give a new --out.")
    if not average and replicas is None:
        model = SavedModel.of(fusion)
        write_model(model, model_card(model.document, Summary(fusion), None), out)
        return None
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".averaged-", dir=out.absolute().parent) as scratch:
        slimmer = Slimmer(fusion, average, replicas, device, Path(scratch))
        model, summary = SavedModel.of(slimmer.fusion), Summary(slimmer.fusion)
        if average:
            model = replace(model, probe_path=slimmer.averaged_probe)
        cost = slimmer.cost(summary)
        write_model(model, model_card(model.document, summary, cost), out)
    return cost


def write_model(model: SavedModel, card: str, out: Path) -> None:
    """model.json comes last, so a folder that has one is whole. No other file is ever replaced."""
    sources: dict[str, Path | bytes] = {p.file_name: model.probe_path(p) for p in model.probes()}
    if model.history:
        np.save(lifts := io.BytesIO(), model.history.log_lifts)
        sources[HISTORY_NAME] = lifts.getvalue()
    if model.routines:
        sources[ROUTINES_NAME] = routines_bytes(model.routines)
    sources[CARD_NAME] = card.encode()
    checksums = {
        name: file_checksum(source) if isinstance(source, Path) else checksum(source)
        for name, source in sources.items()
    }
    document = model.document.model_copy(update={"checksums": checksums})
    description = out / "model.json"
    if description.exists():
        # The same model may be written again, which mends any file that was damaged.
        if description.read_bytes() != document.to_bytes():
            raise TapJepaError(f"{out} holds another model. Give a new --out, or delete it first.")
    elif taken := [
        n for n in sources if (out / n).exists() and file_checksum(out / n) != checksums[n]
    ]:
        raise TapJepaError(f"{out} already has another {first_few(taken)}. Give a new --out.")
    for name, source in sources.items():
        with (
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as original,
            replacing(out / name) as copy,
        ):
            shutil.copyfileobj(original, copy)
    document.write(description)
