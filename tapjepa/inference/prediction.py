"""Predictions on any video, with the pipeline's own code."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from tapjepa.core.data.classes import Floats, class_key, class_name
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.devices import choose_device
from tapjepa.core.recipe import FIELDS, FieldName
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.scoring.objectives import log_probability
from tapjepa.core.store.runs import Run, probe_path
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import progress, say
from tapjepa.extract.backbone.model import WEIGHTS_KEY, Backbone
from tapjepa.extract.backbone.tokenizer import Record, tokenize
from tapjepa.extract.footage import clips_before, duration_seconds, source_at, start_ns
from tapjepa.extract.video.augment import Pixels
from tapjepa.extract.video.sources import Source
from tapjepa.fuse.balance import UNTUNED, final_scores, given_balances
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.holdout import Holdout
from tapjepa.inference.answers import Guess, Prediction
from tapjepa.inference.export import Model
from tapjepa.probe.model import blank_probe, load_probe
from tapjepa.probe.step import Engine

MAX_TIMES = 20_000
CLIPS_AT_ONCE = 64
PICTURED = 8


def predict(
    video: str | Path,
    at: float | Sequence[float] = (),
    *,
    every: float | None = None,
    work: str | Path | None = None,
    run: str = "default",
    model: str | Path | None = None,
    balanced: bool = False,
    top: int = 5,
    picture: str | Path | None = None,
    checkpoint: str | Path | None = None,
    device: str = "auto",
) -> list[Prediction]:
    """The best classes for an action that starts at each time, from a run or an exported model."""
    source = source_at(Path(video))
    starts = _starts(source, np.atleast_1d(at).tolist(), every)
    if picture and Path(picture).suffix.lower() not in (".png", ".jpg", ".jpeg", ".svg", ".pdf"):
        raise TapJepaError(f"The picture must be a .png, .jpg, .svg or .pdf file, not {picture}.")
    trained = _open_model(work, run, model)
    backbone = _open_backbone(trained, checkpoint, device)

    predictions: dict[int, Prediction] = {}
    pixels: dict[int, Pixels] = {}
    records = tokenize(clips_before(source, starts, trained.recipe), backbone, trained.layout)
    with progress("Predicting", len(starts), "clip", show=len(starts) > PICTURED) as bar:
        while some := list(islice(records, CLIPS_AT_ONCE)):
            fused = _fused_scores(trained, some, backbone.device)
            guesses = _guesses(trained, fused, balanced, max(1, top))
            for (clip, _, _), fields in zip(some, guesses, strict=True):
                seconds = clip.view.start_ns / SECOND_NS
                predictions[clip.view.row] = Prediction(seconds, clip.frame_times, *fields)
                if clip.view.row < PICTURED:
                    pixels[clip.view.row] = clip.pixels
                if clip.stand_in_frames:
                    say(f"Earlier frames stand in for undecodable ones before {seconds:g} s.")
            bar.update(len(some))
    if picture:
        from tapjepa.inference.picture import draw_predictions

        draw_predictions([(predictions[row], pixels[row]) for row in sorted(pixels)], Path(picture))
    return [predictions[row] for row in range(len(starts))]


def _starts(source: Source, at: list[float], every: float | None) -> list[int]:
    starts, seconds = list(map(start_ns, at)), duration_seconds(source)
    if every is not None:
        if not seconds / MAX_TIMES < every < np.inf:
            raise TapJepaError(f"--every must be positive and give at most {MAX_TIMES:,} times.")
        scan = every * np.arange(1, int(seconds / every) + 1)
        starts += map(start_ns, scan[scan >= 1].tolist())
    if not 0 < len(starts) <= MAX_TIMES:
        raise TapJepaError(
            f"Give from 1 to {MAX_TIMES:,} times with --at or --every. "
            f"{source.path} lasts {seconds:.2f} s."
        )
    return starts


def _open_model(work: str | Path | None, run: str, model: str | Path | None) -> Model:
    if model is not None and work is None:
        return Model.open(Path(model))
    if work is not None and model is None:
        opened = Run.open(Work.open(Path(work)), run)
        return Model.of(Holdout([opened], opened.recipe.fusion))
    raise TapJepaError("Give either --work or --model.")


def _open_backbone(model: Model, checkpoint: str | Path | None, device: str) -> Backbone:
    chosen, precision = choose_device(device), model.fingerprint["backbone.precision"]
    settings = {
        "backbone.checkpoint": str(checkpoint or model.recipe.backbone.checkpoint),
        # A CPU is slow in fp16, and fp32 gives nearly the same tokens.
        "backbone.precision": "fp32" if (precision, chosen.type) == ("fp16", "cpu") else precision,
    }
    backbone = Backbone.open(model.recipe.updated(settings).backbone, chosen, compiled=False)
    if backbone.checkpoint.digest() != model.fingerprint[WEIGHTS_KEY]:
        raise TapJepaError(f"{backbone.checkpoint.path} is not what the probes were trained on.")
    return backbone


def _fused_scores(model: Model, records: list[Record], device: torch.device) -> Floats:
    """Probes are loaded one at a time: all of ViT-G's together would take 40 GB."""
    recipe, layout = model.recipe, model.layout
    buffer = layout.buffer(len(records))
    buffer[:, : layout.dtype.itemsize] = [record.data for record in records]
    on_device = torch.from_numpy(buffer).to(device)
    engine = Engine(recipe, layout, model.classes, device, compiled=False)
    probe = blank_probe(recipe.probe, layout.width, model.classes, device)
    logits = {}
    for replica in model.replicas:
        for epoch in model.epochs:
            load_probe(probe, probe_path(model.folder, replica, epoch))
            logits[replica, epoch] = engine.score([probe], on_device)[0].cpu().numpy()
    members = Members(
        model.classes,
        recipe.probe.replicas,
        model.replicas,
        model.epochs,
        lambda replica, epoch, rows: logits[replica, epoch][rows],
    )
    ensemble = Ensemble([members])
    return ensemble.fuse(np.arange(len(records)), ensemble.mixtures(recipe.fusion))


def _guesses(model: Model, fused: Floats, balanced: bool, top: int) -> Iterator[list[list[Guess]]]:
    """For each clip, each field's best classes."""
    classes, names = model.classes, (model.verb_names, model.noun_names)
    balances = (given_balances(model.recipe.fusion) or UNTUNED) if balanced else None

    def best(field: FieldName, scores: Floats, implied: Floats) -> list[Guess]:
        return [
            Guess(
                class_name(field, int(classes.labels[field][column]), *names),
                class_key(field, int(classes.labels[field][column])),
                float(scores[column]),
                float(implied[column] / implied.sum()),
            )
            for column in top_columns(scores[None], top)[0]
        ]

    for row in zip(final_scores(fused, classes, balances), fused, strict=True):
        scores, implied = map(classes.by_field, (row[0], np.exp(log_probability(row[1]))))
        yield [best(field, scores[field], implied[field]) for field in FIELDS]
