"""Answering for one video: its clips go in, in order, and history builds up as they do."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import FieldName
from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.system.console import say
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.extract.video.clips import Clip
from tapjepa.fuse.memory import Memory, remembered_names
from tapjepa.fuse.ranking import Ranker
from tapjepa.inference.answers import Guess, Prediction
from tapjepa.inference.probes import ResidentProbes
from tapjepa.inference.saved import ModelDocument

CLIPS_FOR_EACH_RELOAD = 64

Onlooker = Callable[[Clip[ClipId]], None]
"""Is shown the clip of each prediction."""


class Session:
    """The state of a series of predictions."""

    def __init__(
        self,
        document: ModelDocument,
        tokenizer: Tokenizer,
        probes: ResidentProbes,
        ranker: Ranker,
        balanced: bool,
        top: int,
        onlooker: Onlooker | None,
    ) -> None:
        self._document, self._tokenizer, self._probes = document, tokenizer, probes
        self._ranker, self._balanced, self._top = ranker, balanced, max(1, top)
        self._onlooker = onlooker
        self._memory = Memory(probes.classes) if any(r.recognises for r in document.runs) else None

    def one_by_one(self, clips: Iterable[Clip[ClipId]]) -> Iterator[tuple[int, Prediction]]:
        """The row and the answer of each action, for clips that come in order."""
        for clip in clips:
            yield from self._take(*self._scored([clip])[0])

    def in_order(
        self, clips: Iterable[Clip[ClipId]], order: Sequence[ClipId]
    ) -> Iterator[tuple[int, Prediction]]:
        """The same, for clips that may come early, and that may wait to be scored together."""
        size = 1 if self._probes.all_fit else CLIPS_FOR_EACH_RELOAD
        remaining, early, done = iter(clips), {}, 0
        while some := list(islice(remaining, size)):
            early.update({scored[0]: scored for scored in self._scored(some)})
            while done < len(order) and order[done] in early:
                yield from self._take(*early.pop(order[done]))
                done += 1

    def _scored(self, clips: list[Clip[ClipId]]) -> list[tuple[ClipId, list[float], Floats]]:
        """An action's clip gets its fused scores, and a scan's its recognised probabilities."""
        scored = []
        for is_scan, score in ((True, self._probes.recognised), (False, self._probes.fused)):
            if some := [clip for clip in clips if (clip.key.view.kind == "scan") == is_scan]:
                # One clip at a time, so that a file and a stream give exactly the same tokens.
                records = [record.data for record in self._tokenizer.records(some, size=1)]
                scored += [
                    (c.key, c.frame_times, s) for c, s in zip(some, score(records), strict=True)
                ]
        for clip in clips:
            if clip.key.view.kind != "scan":
                if clip.stand_in_frames:
                    say(f"Earlier frames stand in for undecodable ones in {clip.key.action_id}.")
                if self._onlooker:
                    self._onlooker(clip)
        return scored

    def _take(
        self, key: ClipId, frame_times: list[float], scores: Floats
    ) -> Iterator[tuple[int, Prediction]]:
        if key.view.kind != "scan":
            yield key.row, self._answer(key.start_ns / SECOND_NS, frame_times, scores)
        elif self._memory:
            self._memory.observe(self._tokenizer.window.cutoff_ns(key), scores)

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
