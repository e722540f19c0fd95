"""A model that stays loaded, and predicts from files, arrays and streams."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.devices import choose_device, suits
from tapjepa.core.recipe import Products
from tapjepa.core.store.lineage import judge_overlap
from tapjepa.core.store.runs import open_runs
from tapjepa.core.system.console import say
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.backbone.precision import describe_arithmetic, has_int8
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.extract.collector import Frame, array_frames, collect_clips, decoded_frames
from tapjepa.extract.footage import Footage, naming, start_ns
from tapjepa.extract.orders import Cutter
from tapjepa.extract.video.clips import Clip
from tapjepa.extract.video.stream import stream_frames
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.ranking import Ranker
from tapjepa.inference.answers import Prediction
from tapjepa.inference.probes import ResidentProbes
from tapjepa.inference.saved import SavedModel
from tapjepa.inference.session import Onlooker, Session
from tapjepa.inference.threads import only_latest, read_ahead
from tapjepa.inference.times import Times, clips_needed, times_of

MAX_TIMES = 20_000
CLIPS_READ_AHEAD = 2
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
    ) -> None:
        self._document = document = saved.document
        chosen, recipe = choose_device(device), document.recipe
        self._probes = ResidentProbes(saved, chosen)
        precision = document.fingerprint["backbone.precision"]
        # Any 16-bit tokens are nearer to those of fp32 than to those of the other kind.
        precision = precision if suits(precision, chosen) else "fp32"
        trained_in_int8 = document.fingerprint.get("backbone.products") == "int8"
        arithmetic = {
            "backbone.precision": precision,
            "backbone.products": products
            or ("int8" if trained_in_int8 and has_int8(chosen) else "float"),
        }
        place = {"backbone.checkpoint": str(checkpoint or recipe.backbone.checkpoint)}
        settings = recipe.updated(place | arithmetic).backbone
        self.description = describe_arithmetic(settings, chosen)
        backbone = Backbone.open(settings, chosen, compiled=False)
        now = {k: v for k, v in backbone.fingerprint().items() if k not in arithmetic}
        judge_overlap(document.fingerprint, now).require_current(
            f"{backbone.checkpoint.path} is not what the probes were trained on",
            "Give those weights with --checkpoint.",
        )
        _ = backbone.networks
        self._window = recipe.window
        self._tokenizer = Tokenizer(backbone, document.layout, self._window)
        self._cutter = Cutter(self._window, recipe.clip.resolution, may_flip=False)
        self._ranker = Ranker(self._probes.objective, saved.history)
        self._scan = next((run.recipe.scan for run in document.runs if run.recognises), None)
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
    ) -> list[Prediction]:
        """The best classes for an action that starts at each time.

        `video` is a path, an open binary file, or uint8 frames [T, H, W, 3] at `fps`. With frames
        and no times, the action is the one after the last frame.
        """
        times = times_of(every, start, stop)
        return list(self.answers(video, at, times, fps=fps, balanced=balanced, top=top))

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
    ) -> Iterator[Prediction]:
        """A prediction every so many seconds, from (seconds, uint8 [H, W, 3]) as they come.

        Each is given once its cut-off has passed. With `live`, the frames are read in a thread, and
        predictions are skipped where that is the only way to keep up.
        """
        session = self._session(balanced, top, None)
        return self._from_frames(array_frames(frames), [], Times(every, start, stop), live, session)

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
        onlooker: Onlooker | None = None,
    ) -> Iterator[Prediction]:
        """What `predict` returns, each prediction as soon as it is ready."""
        session = self._session(balanced, top, onlooker)
        starts = [start_ns(seconds, self._window) for seconds in np.atleast_1d(at).tolist()]
        if isinstance(video, str | Path) and not (live or is_stream(video)):
            yield from self._from_file(Path(video), fps, starts, times, session)
        elif isinstance(video, str | Path) or hasattr(video, "read"):
            source: Any = Path(video) if isinstance(video, str) else video
            with naming(getattr(video, "name", video)):
                frames = decoded_frames(stream_frames(source))
                yield from self._from_frames(frames, starts, times, live, session)
        else:
            if not (fps and 0 < fps < math.inf) or np.ndim(video) != 4 or not len(video):
                raise TapJepaError("Frames must be an array [T, H, W, 3], with their rate as fps.")
            rate = Fraction(float(fps)).limit_denominator(1001)
            seconds = [index / rate for index in range(len(video))]
            if not (starts or times):
                starts = [round(seconds[-1] * SECOND_NS) + self._window.gap_ns]
            frames = array_frames(zip(seconds, video, strict=True))  # type: ignore[arg-type]
            yield from self._from_frames(frames, starts, times, False, session)

    def _session(self, balanced: bool, top: int, onlooker: Onlooker | None) -> Session:
        parts = self._document, self._tokenizer, self._probes, self._ranker
        return Session(*parts, balanced, top, onlooker)

    def _from_file(
        self,
        path: Path,
        fps: float | None,
        starts: list[int],
        times: Times | None,
        session: Session,
    ) -> Iterator[Prediction]:
        footage, gap_ns = self._footage(path, fps), self._window.gap_ns
        if times:
            regular = times.starts_ns(footage.first_frame_ns + gap_ns)
            within = takewhile(lambda ns: ns - gap_ns <= footage.last_frame_ns, regular)
            starts = [*starts, *islice(within, MAX_TIMES + 1)]
        if not 0 < len(starts) <= MAX_TIMES:
            raise TapJepaError(
                f"Give from 1 to at most {MAX_TIMES:,} times with --at or --every. "
                f"{path} lasts {footage.end_seconds:.2f} s."
            )
        if (cutoff := (max(starts) - gap_ns) / SECOND_NS) > footage.end_seconds:
            raise TapJepaError(
                f"{path} ends at {footage.end_seconds:.3f} s, before {cutoff:.3f} s."
            )
        order = list(
            clips_needed(_rising(starts), self._window, self._scan, footage.first_frame_ns)
        )
        with closing(read_ahead(footage.clips(self._cutter, order), CLIPS_READ_AHEAD)) as clips:
            yield from _by_row(session.in_order(clips, order))

    def _footage(self, path: Path, fps: float | None) -> Footage:
        """The latest video stays open, so that another time in it costs no new look at the file."""
        status = path.stat() if path.exists() else None
        key = (path, fps, status and (status.st_ino, status.st_size, status.st_ctime_ns))
        if not self._latest or self._latest[0] != key:
            self._latest = key, Footage(path, fps)
        return self._latest[1]

    def _from_frames(
        self,
        frames: Iterable[Frame],
        starts: list[int],
        times: Times | None,
        live: bool,
        session: Session,
    ) -> Iterator[Prediction]:
        if bool(starts) == bool(times) or (starts and live):
            raise TapJepaError("A stream takes either --at or --every, and --live needs --every.")

        def plan(first_frame_ns: int) -> Iterator[ClipId]:
            earliest = first_frame_ns + self._window.gap_ns
            if starts and min(starts) < earliest:
                raise TapJepaError(
                    f"The frames begin at {first_frame_ns / SECOND_NS:g} s, too late."
                )
            rows = enumerate(times.starts_ns(earliest)) if times else _rising(starts)
            return clips_needed(rows, self._window, self._scan, first_frame_ns)

        clips = collect_clips(frames, plan, self._cutter)
        if times:
            answers = session.one_by_one(_keeping_up(clips) if live else clips)
            yield from (prediction for _, prediction in answers)
        elif len(found := list(_by_row(session.one_by_one(clips)))) == len(starts):
            yield from found
        else:
            cutoff = (max(starts) - self._window.gap_ns) / SECOND_NS
            raise TapJepaError(f"The frames end before {cutoff:.3f} s, the last that is needed.")


def is_stream(video: str | Path) -> bool:
    """Whether a path is a pipe or a device, which can be read only once."""
    path = Path(video)
    return path.exists() and not (path.is_file() or path.is_dir())


def _rising(starts: list[int]) -> list[tuple[int, int]]:
    return sorted(enumerate(starts), key=lambda pair: pair[1])


def _by_row(answers: Iterable[tuple[int, Prediction]]) -> Iterator[Prediction]:
    """Answers in the order in which their times were given."""
    early, done = {}, 0
    for row, prediction in answers:
        early[row] = prediction
        while done in early:
            yield early.pop(done)
            done += 1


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
            scans = f" and {told['scan']:,} clips of history" if told["scan"] else ""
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
) -> Model:
    """Load an exported model; or one or more runs of a work folder, fused.

    `products` is the backbone's arithmetic. By default it is what the probes were trained on.
    """
    if model is not None and work is None:
        return Model(SavedModel.open(Path(model)), checkpoint, device, products)
    if work is not None and model is None:
        names = [run] if isinstance(run, str | Path) else run
        runs = open_runs(Path(work), list(map(str, names)))
        return Model(
            SavedModel.of(Fusion(runs, runs[0].recipe.fusion)), checkpoint, device, products
        )
    raise TapJepaError("Give either --work or --model.")
