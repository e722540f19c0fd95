"""Answering for one video: its clips go in, in order, and what is remembered builds up."""

from collections.abc import Callable, Iterator, Sequence

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import FieldName
from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.system.console import say
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.extract.video.clips import Clip
from tapjepa.fuse.history.recall import Memory, remembered_names
from tapjepa.fuse.ranking import Ranker
from tapjepa.inference.answers import Guess, Prediction
from tapjepa.inference.continuous import ContinuousSession
from tapjepa.inference.export.saved_model import ModelDocument
from tapjepa.inference.probes import ClipScores, ResidentProbes

ClipListener = Callable[[Clip[ClipId]], None]
"""A function that is called with the clip of each prediction."""


class Session:
    """The state of a series of predictions on one video."""

    def __init__(
        self,
        document: ModelDocument,
        tokenizer: Tokenizer,
        probes: ResidentProbes,
        ranker: Ranker,
        continuous: ContinuousSession | None,
        balanced: bool,
        top: int,
        on_clip: ClipListener | None,
    ) -> None:
        self._document, self._tokenizer, self._probes = document, tokenizer, probes
        self._ranker, self._balanced, self._top = ranker, balanced, max(1, top)
        self._continuous, self._on_clip = continuous, on_clip
        self._memory = Memory(probes.classes) if any(r.recognises for r in document.runs) else None
        self._scan, self._scanned_ns = document.scan, 0

    def answers(self, clips: Sequence[Clip[ClipId]]) -> Iterator[tuple[int, Prediction]]:
        """The row and the prediction of each clip, except for clips that only feed the scan."""
        scored_clips: dict[ClipId, ClipScores] = {}
        for are_answered in (False, True):
            if some := [clip for clip in clips if (clip.key.view.kind != "scan") == are_answered]:
                # One clip at a time, so that a file and a stream give exactly the same tokens.
                records = [record.data for record in self._tokenizer.records(some, size=1)]
                found = self._probes.read(records, are_answered)
                scored_clips |= zip((clip.key for clip in some), found, strict=True)
        for clip in clips:
            if prediction := self._take(clip, scored_clips[clip.key]):
                yield clip.key.row, prediction

    def _take(self, clip: Clip[ClipId], scored: ClipScores) -> Prediction | None:
        """Update the memory with one clip, and return its prediction if it is to be answered.

        A prediction's own clip also feeds the scan, if its cut-off is on the grid.
        """
        cutoff_ns = self._tokenizer.window.cutoff_ns(clip.key)
        is_on_grid = self._scan is not None and cutoff_ns % self._scan.number == 0
        if is_on_grid and cutoff_ns > self._scanned_ns:
            self._scanned_ns = cutoff_ns
            if self._memory and scored.recognised is not None:
                self._memory.observe(cutoff_ns, scored.recognised)
        if scored.fused is None:
            if self._continuous:
                self._continuous.observe(cutoff_ns, scored.continuous)
            return None
        if clip.stand_in_frames:
            say(f"Earlier frames stand in for undecodable ones in {clip.key.action_id}.")
        if self._on_clip:
            self._on_clip(clip)
        prediction = self._answer(clip.key.start_ns / SECOND_NS, clip.frame_times, scored.fused)
        if self._continuous:
            return self._continuous.completed(prediction, cutoff_ns, scored.continuous, self._top)
        return prediction

    def _answer(self, at: float, frame_times: list[float], fused: Floats) -> Prediction:
        classes, space = self._probes.classes, self._document.space
        recalled = self._memory.recall()[None] if self._memory else None
        ranking = self._ranker.rank(fused[None], self._document.recipe.fusion, recalled)
        scores = classes.by_field(ranking.balanced if self._balanced else ranking.plain)
        guesses: dict[FieldName, list[Guess]] = {"verb": [], "noun": []}
        for field, (implied,) in classes.by_field(ranking.probabilities).items():
            (best,), total = top_columns(scores[field], self._top), implied.sum()
            guesses[field] = [
                Guess(
                    space.name(field, label),
                    space.key(field, label),
                    float(scores[field][0, column]),
                    float(implied[column] / total),
                )
                for column, label in zip(best, classes.labels[field][best].tolist(), strict=True)
            ]
        remembered = {} if recalled is None else remembered_names(recalled[0], classes, space)
        return Prediction(
            at, frame_times, guesses["verb"], guesses["noun"], guesses["action"], remembered
        )
