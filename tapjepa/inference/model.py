"""A model that stays loaded, and predicts from files, arrays and streams."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import batched, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tapjepa.core.data.windows import SECOND_NS, ClipId, to_ns
from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.core.nn.devices import choose_device, is_native_precision
from tapjepa.core.recipe import Products
from tapjepa.core.store.lineage import judge_overlap
from tapjepa.core.store.runs import open_runs
from tapjepa.core.system.console import say
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.backbone.precision import describe_arithmetic, has_int8
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.extract.breaks import unless_blind
from tapjepa.extract.footage import Footage, naming, start_ns
from tapjepa.extract.stream_clips import Frame, array_frames, collect_clips, decoded_frames
from tapjepa.extract.video.clips import Clip, Cutter
from tapjepa.extract.video.decoding.stream import stream_frames
from tapjepa.extract.video.decoding.watchdog import Watchdog
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.ranking import Ranker
from tapjepa.inference.answers import Prediction
from tapjepa.inference.continuous import continuous_session
from tapjepa.inference.export.saved_model import SavedModel
from tapjepa.inference.probes import ResidentProbes
from tapjepa.inference.session import ClipListener, Session
from tapjepa.inference.threads import only_latest, read_ahead
from tapjepa.inference.times import PredictionSchedule, Times, times_of

MAX_TIMES = 20_000
CLIPS_READ_AHEAD = 2
CLIPS_FOR_EACH_RELOAD = 64
SECONDS_BETWEEN_NOTICES = 5

Video = str | Path | BinaryIO | np.ndarray


class Model:
    """A backbone and its probes on one device. Make one with `load_model`."""

    def __init__(
        self,
        saved: SavedModel,
        checkpoint: str | Path | None,
        device: str,
        products: Products | None,
        decode_timeout: float = DECODE_TIMEOUT_SECONDS,
    ) -> None:
        self._decode_timeout = decode_timeout
        self._saved, document = saved, saved.document
        chosen, recipe = choose_device(device), document.recipe
        self._probes = ResidentProbes(saved, chosen)
        precision = document.fingerprint["backbone.precision"]
        # fp16 and bf16 tokens are each nearer to fp32 tokens than to each other.
        precision = precision if is_native_precision(precision, chosen) else "fp32"
        trained_in_int8 = document.fingerprint.get("backbone.products") == "int8"
        products = products or ("int8" if trained_in_int8 and has_int8(chosen) else "float")
        arithmetic = {"backbone.precision": precision, "backbone.products": products}
        place = {"backbone.checkpoint": str(checkpoint or recipe.backbone.checkpoint)}
        settings = recipe.updated(place | arithmetic).backbone
        self.description = describe_arithmetic(settings, chosen)
        backbone = Backbone.open(settings, chosen, compiled=False)
        now = {k: v for k, v in backbone.fingerprint().items() if k not in arithmetic}
        judge_overlap(document.fingerprint, now).require_current(
            f"{backbone.checkpoint.path} is not what the probes were trained on",
            "Give those weights with --checkpoint.",
        )
        _ = backbone.networks  # Loads the weights now, so that the first prediction is not slow.
        self._window, self.gap_seconds = recipe.window, recipe.clip.gap
        self._tokenizer = Tokenizer(backbone, document.layout, self._window)
        self._cutter = Cutter(self._window, recipe.clip.resolution, may_flip=False)
        self._ranker = Ranker(self._probes.objective, saved.history)
        self._scan = document.scan
        self._latest: tuple[object, Footage] | None = None

    def predict(
        self,
        video: Video,
        at: float | Sequence[float] = (),
        *,
        every: float | None = None,
        start: float = 0.0,
        stop: float = math.inf,
        fps: float | None = None,
        balanced: bool = False,
        top: int = 5,
        false_alarms: float | None = None,
    ) -> list[Prediction]:
        """The best classes for an action that starts at each time.

        `video` is a path, an open binary file, or uint8 frames [T, H, W, 3] at `fps`. With frames
        and no times, the action is taken to start one gap after the last frame. `false_alarms` is
        how many false alerts a minute a continuous model may give.
        """
        times = times_of(every, start, stop)
        return list(
            self.answers(
                video, at, times, fps=fps, balanced=balanced, top=top, false_alarms=false_alarms
            )
        )

    def watch(
        self,
        frames: Iterable[tuple[float, Any]],
        every: float = 1.0,
        *,
        start: float = 0.0,
        stop: float = math.inf,
        live: bool = False,
        balanced: bool = False,
        top: int = 5,
        false_alarms: float | None = None,
    ) -> Iterator[Prediction]:
        """A prediction every so many seconds, from (seconds, uint8 [H, W, 3]) as they come.

        Each prediction is given once its cut-off has passed. With `live`, the frames are read in a
        thread, and predictions are skipped where that is the only way to keep up.
        """
        times = Times(every, start, stop)
        session = self._session(times, balanced, top, false_alarms, None)
        schedule = PredictionSchedule([], times, self._window, self._scan)
        clips = self._collected(array_frames(frames), schedule)
        return self._from_stream(clips, schedule, live, session)

    def answers(
        self,
        video: Video,
        at: float | Sequence[float],
        times: Times | None,
        *,
        fps: float | None = None,
        live: bool = False,
        balanced: bool = False,
        top: int = 5,
        false_alarms: float | None = None,
        on_clip: ClipListener | None = None,
    ) -> Iterator[Prediction]:
        """What `predict` returns, each prediction as soon as it is ready."""
        session = self._session(times, balanced, top, false_alarms, on_clip)
        starts = [start_ns(seconds, self._window) for seconds in np.atleast_1d(at).tolist()]
        schedule = PredictionSchedule(starts, times, self._window, self._scan)
        if isinstance(video, str | Path) and not (live or is_stream(video)):
            yield from self._from_file(Path(video), fps, schedule, session)
        elif isinstance(video, str | Path) or hasattr(video, "read"):
            source: Any = Path(video) if isinstance(video, str) else video
            watchdog = Watchdog(self._decode_timeout)
            with naming(getattr(video, "name", video)):
                clips = self._collected(decoded_frames(stream_frames(source, watchdog)), schedule)
                yield from self._from_stream(watchdog.each(clips), schedule, live, session)
        else:
            if not (fps and 0 < fps < math.inf) or np.ndim(video) != 4 or not len(video):
                raise TapJepaError("Frames must be an array [T, H, W, 3], with their rate as fps.")
            rate = Fraction(float(fps)).limit_denominator(1001)
            seconds = [index / rate for index in range(len(video))]
            if not (starts or times):
                schedule.starts_ns = [round(seconds[-1] * SECOND_NS) + self._window.gap_ns]
            frames = array_frames(zip(seconds, video, strict=True))  # type: ignore[arg-type]
            yield from self._from_stream(
                self._collected(frames, schedule), schedule, False, session
            )

    def _session(
        self,
        times: Times | None,
        balanced: bool,
        top: int,
        false_alarms: float | None,
        on_clip: ClipListener | None,
    ) -> Session:
        continuous = continuous_session(
            self._saved, false_alarms, to_ns(times.every) if times else None
        )
        parts = self._saved.document, self._tokenizer, self._probes, self._ranker, continuous
        return Session(*parts, balanced, top, on_clip)

    def _from_file(
        self, path: Path, fps: float | None, schedule: PredictionSchedule, session: Session
    ) -> Iterator[Prediction]:
        footage = self._footage(path, fps)
        footage.note_breaks(schedule.breaks)
        rows = list(islice(schedule.rows(footage.first_frame_ns), MAX_TIMES + 1))
        if not 0 < len(rows) <= MAX_TIMES:
            raise TapJepaError(
                f"Give from 1 to at most {MAX_TIMES:,} times with --at or --every. "
                f"{path} lasts {footage.end_seconds:.2f} s."
            )
        _, last_start_ns = rows[-1]
        if (cutoff := (last_start_ns - self._window.gap_ns) / SECOND_NS) > footage.end_seconds:
            raise TapJepaError(
                f"{path} ends at {footage.end_seconds:.3f} s, before {cutoff:.3f} s."
            )
        wanted = list(schedule.clips(footage.first_frame_ns))
        clips = footage.clips(self._cutter, wanted, schedule.is_optional)
        try:
            with closing(read_ahead(clips, CLIPS_READ_AHEAD)) as ready:
                yield from _by_row(self._in_batches(ready, session), len(schedule.starts_ns))
        except VideoError:
            # A decoder that hung may still be using the open video.
            self._latest = None
            raise

    def _in_batches(
        self, clips: Iterator[Clip[ClipId]], session: Session
    ) -> Iterator[tuple[int, Prediction]]:
        """Answer clips in batches, so that probes that do not fit in memory are read less often."""
        size = 1 if self._probes.all_fit else CLIPS_FOR_EACH_RELOAD
        for batch in batched(clips, size, strict=False):
            yield from session.answers(batch)

    def _footage(self, path: Path, fps: float | None) -> Footage:
        """Open a video. The latest video stays open, so that asking about it again is quick."""
        status = path.stat() if path.exists() else None
        key = (path, fps, status and (status.st_ino, status.st_size, status.st_ctime_ns))
        if not self._latest or self._latest[0] != key:
            self._latest = key, Footage(path, fps, self._decode_timeout)
        return self._latest[1]

    def _collected(
        self, frames: Iterable[Frame], schedule: PredictionSchedule
    ) -> Iterator[Clip[ClipId]]:
        """The clips of frames that arrive one at a time."""

        def plan(first_frame_ns: int) -> Iterator[ClipId]:
            if min(schedule.starts_ns, default=math.inf) < first_frame_ns + self._window.gap_ns:
                raise TapJepaError(
                    f"The frames begin at {first_frame_ns / SECOND_NS:g} s, too late."
                )
            return schedule.clips(first_frame_ns)

        clips = collect_clips(schedule.breaks.noting(frames), plan, self._cutter)
        wanted = (clip for clip in clips if schedule.still_wants(clip.key))
        return unless_blind(wanted, schedule.is_optional)

    def _from_stream(
        self,
        clips: Iterator[Clip[ClipId]],
        schedule: PredictionSchedule,
        live: bool,
        session: Session,
    ) -> Iterator[Prediction]:
        starts, times = schedule.starts_ns, schedule.times
        if bool(starts) == bool(times) or (starts and live):
            raise TapJepaError("A stream takes either --at or --every, and --live needs --every.")
        taken = _keeping_up(clips) if live else clips
        answers = _by_row((one for clip in taken for one in session.answers([clip])), len(starts))
        if times:
            yield from answers
        elif len(found := list(answers)) == len(starts):
            yield from found
        else:
            cutoff = (max(starts) - self._window.gap_ns) / SECOND_NS
            raise TapJepaError(f"The frames end before {cutoff:.3f} s, the last that is needed.")


def is_stream(video: str | Path) -> bool:
    """Whether a path is a pipe or a device, which can be read only once."""
    path = Path(video)
    return path.exists() and not (path.is_file() or path.is_dir())


def _by_row(answers: Iterable[tuple[int, Prediction]], named_rows: int) -> Iterator[Prediction]:
    """Reorder answers: the named times as given, and then the regular times as they come."""
    early, done = {}, 0
    for row, prediction in answers:
        early[row] = prediction
        while done < named_rows and done in early:
            yield early.pop(done)
            done += 1
        if done == named_rows:
            yield from early.values()
            early.clear()


def _keeping_up(clips: Iterable[Clip[ClipId]]) -> Iterator[Clip[ClipId]]:
    """Only the latest clips, with a notice now and then of how many were skipped."""
    skipped = {"evaluation": 0, "scan": 0}
    told, told_at = dict(skipped), -math.inf

    def count(clip: Clip[ClipId]) -> None:
        skipped[clip.key.view.kind] += 1

    def tell() -> None:
        nonlocal told, told_at
        if skipped != told:
            told, told_at = dict(skipped), time.monotonic()
            scans = f" and {told['scan']:,} clips of the scan" if told["scan"] else ""
            say(f"Skipped {told['evaluation']:,} predictions{scans} so far, to keep up.")

    for clip in only_latest(clips, lambda clip: clip.key.view.kind, count):
        if time.monotonic() - told_at > SECONDS_BETWEEN_NOTICES:
            tell()
        yield clip
    tell()


def load_model(
    model: str | Path | None = None,
    *,
    work: str | Path | None = None,
    run: str | Path | Sequence[str | Path] = "default",
    checkpoint: str | Path | None = None,
    device: str = "auto",
    products: Products | None = None,
    decode_timeout: float = DECODE_TIMEOUT_SECONDS,
) -> Model:
    """Load an exported model; or one or more runs of a work folder, fused.

    `products` is the backbone's arithmetic. By default it is what the probes were trained on.
    `decode_timeout` is the seconds for which a decoder may show no progress.
    """
    if model is not None and work is None:
        return Model(SavedModel.open(Path(model)), checkpoint, device, products, decode_timeout)
    if work is not None and model is None:
        names = [run] if isinstance(run, str | Path) else run
        runs = open_runs(Path(work), list(map(str, names)))
        saved = SavedModel.of(Fusion(runs, runs[0].recipe.fusion))
        return Model(saved, checkpoint, device, products, decode_timeout)
    raise TapJepaError("Give either --work or --model.")
