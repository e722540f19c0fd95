"""How far a work folder's store and runs have come. It reads no clip and no scores."""

from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from tapjepa.core.data.windows import distinct_clips
from tapjepa.core.errors import DamageError, StoreError, first_few
from tapjepa.core.store.replicas import EpochEntry
from tapjepa.core.store.runs import HOLDOUT, TEST, Run, open_folds
from tapjepa.core.store.tokens import TokenStore, has_store
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import format_bytes, format_table
from tapjepa.extract.plan import clip_bytes


def status_of(root: Path) -> dict[str, Any]:
    """The facts that `status` shows, as JSON."""
    work = Work.open(root)
    store = _store_status(TokenStore(work)) if has_store(work.store_path) else None
    return {"store": store, "runs": [_run_status(work, name) for name in work.run_names()]}


def _store_status(store: TokenStore) -> dict[str, Any]:
    request = store.work.request
    views = {array: request.clips_of(*array, store.first_frame_ns) for array in request.arrays()}
    missing = {array: store.lacking(clips) for array, clips in views.items()}
    lacking = distinct_clips(chain.from_iterable(missing.values()))
    wanted = {clip.key for clips in views.values() for clip in clips}
    stored = store.stored_clips()
    remaining = {clip.video_id for clip in lacking}
    return {
        "path": str(store.path),
        "complete": not lacking,
        "clips": len(wanted) - len(lacking),
        "missing_clips": len(lacking),
        "unused_clips": sum(clip.key not in wanted for clip in stored),
        "bytes": len(stored) * clip_bytes(store.layout),
        "views": [
            {
                "split": split,
                "view": view.name,
                "clips": len(clips) - len(missing[split, view]),
                "wanted": len(clips),
            }
            for (split, view), clips in views.items()
            if clips
        ],
        "videos": {
            "done": sorted(request.annotations.video_ids - remaining - request.skipped_videos),
            "remaining": sorted(remaining),
            "skipped": sorted(request.skipped_videos),
        },
    }


def _run_status(work: Work, name: str) -> dict[str, Any]:
    try:
        run, *_ = folds = open_folds(work, work.root / "runs" / name)
        replicas = [
            _replica_status(fold, number) for fold in folds for number in run.replica_numbers
        ]
        statuses = {replica["status"] for replica in replicas}
        state = next(s for s in ("unfinished", "finished", "diverged") if s in statuses)
        note = (
            next(filter(None, map(_outdated_scores, folds)), None) if state == "finished" else None
        )
    except StoreError as error:
        state = "damaged" if isinstance(error, DamageError) else "stale"
        return {"run": name, "state": state, "note": str(error), "replicas": []}
    newer = run.newer_data_note()
    return {
        "run": name,
        "state": "outdated" if note else state,
        "note": " ".join(filter(None, [note, newer])) or None,
        "newer_data": bool(newer),
        "epochs": run.recipe.train.epoch_count,
        "replicas": replicas,
    }


def _replica_status(run: Run, number: int) -> dict[str, Any]:
    folder = run.replicas[number]
    log, outcome = folder.log(EpochEntry), folder.outcome()
    if run.recipe.train.folds:
        # A fold's hold-out is only for fitting history, and its figures are not the fold's.
        log = [entry.model_copy(update={"mt5r": {}, "top1": {}}) for entry in log]
    return {
        "replica": number,
        **({"fold": run.folder.name} if run.recipe.train.folds else {}),
        "status": folder.status(),
        "epochs": outcome.epoch if outcome else len(log),
        "skipped_steps": sum(entry.skipped_steps for entry in log),
        "latest": log[-1].model_dump(include={"loss", "mt5r", "top1"}) if log else None,
    }


def _outdated_scores(run: Run) -> str | None:
    for part in (part for part in run.parts if part in (HOLDOUT, TEST)):
        origin = run.origin_of(part)
        for number in run.converged_replicas():
            verdict = run.replicas[number].judge_scores(
                run.recipe.train.epoch_count, str(part), origin, read=False
            )
            if not verdict.is_current:
                reasons = first_few(verdict.changes, "; ")
                return (
                    f"The {part} scores of run {run.name} are outdated: {reasons}. "
                    f"Run `tapjepa train-probes --run {run.name}`."
                )
    return None


def status_text(status: dict[str, Any]) -> str:
    """The result of `status_of` as text."""
    sections = [_store_text(status["store"]) if status["store"] else "There is no token store."]
    if runs := status["runs"]:
        header = ["run", "state", "replicas done", "epoch", "loss", "top-1", "MT5R"]
        sections.append(
            "Runs, with their replicas' mean latest loss and held-out action figures\n"
            + format_table([header, *map(_run_cells, runs)], text_columns=2)
        )
    return "\n\n".join(sections + [run["note"] for run in runs if run["note"]])


def _store_text(store: dict[str, Any]) -> str:
    videos = store["videos"]
    views = [[v["split"], v["view"], f"{v['clips']:,} of {v['wanted']:,}"] for v in store["views"]]
    lines = [
        f"{store['path']}: {'complete' if store['complete'] else 'incomplete'}, with "
        f"{store['clips']:,} clips and {format_bytes(store['bytes'])}",
        format_table(views, text_columns=2),
        f"Videos done: {len(videos['done']):,}",
    ]
    if unused := store["unused_clips"]:
        lines.append(f"Clips that no row wants: {unused:,}. `extract --prune` deletes them.")
    for kind in ("remaining", "skipped"):
        if videos[kind]:
            lines.append(f"Videos {kind}: {len(videos[kind]):,} ({first_few(videos[kind])})")
    return "\n".join(lines)


def _run_cells(run: dict[str, Any]) -> list[str]:
    going = [replica for replica in run["replicas"] if replica["status"] != "diverged"]
    if not going:
        return [run["run"], run["state"], *[""] * 5]
    finished = sum(replica["status"] == "finished" for replica in going)
    latest = [replica["latest"] for replica in going if replica["latest"]]
    figures = (
        ([entry["loss"] for entry in latest], 3),
        ([entry["top1"].get("action") for entry in latest], 1),
        ([entry["mt5r"].get("action") for entry in latest], 1),
    )
    return [
        run["run"],
        run["state"],
        f"{finished} of {len(run['replicas'])}",
        f"{min(replica['epochs'] for replica in going)} of {run['epochs']}",
        *(
            f"{fmean(some):.{digits}f}" if some and None not in some else ""
            for some, digits in figures
        ),
    ]
