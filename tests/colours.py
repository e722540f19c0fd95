"""A toy that can be learnt, as plain csv files: the colours of each second tell the next action.

The top half of the picture shows the verb and the bottom half the noun, so chance is 1 in 12.
"""

import csv

import numpy as np

from tests.videos import steady, write_video

VERBS, NOUNS = ["cut", "open", "wash"], ["box", "cup", "door", "egg"]
VERB_COLOURS = [(230, 30, 30), (30, 210, 30), (40, 40, 230), (128, 128, 128)]
NOUN_COLOURS = [(230, 220, 40), (20, 20, 20), (230, 40, 230), (40, 230, 230), (128, 128, 128)]
SPLITS = {"train": 6, "validation": 5, "test": 1}
SETTINGS = [
    *("cache.draws=0", "probe.blocks=1", "train.epochs=6"),
    *("train.batch_clips=8", "train.learning_rate=2e-2"),
]
FPS = 8


def start_of(scene):
    """The clip before this time shows the second half of the scene."""
    return scene + 1.875


def write_scenes(path, labels, hidden=None, sound_alone=0):
    """One second for each label, and then two of grey. A hidden scene is grey too.

    The first `sound_alone` seconds have no picture.
    """
    hidden = np.zeros(len(labels), bool) if hidden is None else hidden
    halves = [
        (-1, -1) if hide else divmod(n, len(NOUNS)) for n, hide in zip(labels, hidden, strict=True)
    ]
    halves += [(-1, -1)] * 2

    def picture(number):
        verb, noun = halves[sound_alone + number // FPS]
        colours = np.array([VERB_COLOURS[verb], NOUN_COLOURS[noun]], np.uint8)
        return colours.repeat(16, 0)[:, None].repeat(32, 1)

    times = steady(FPS, len(halves))[sound_alone * FPS :]
    return write_video(path, times, picture=picture, extras=sound_alone > 0)


def make_colours(folder, scenes=12, run_length=1, hidden=0.0, splits=SPLITS):
    """Each label lasts `run_length` scenes. Also writes `one_label`, a folder of other files."""
    rng, tables = np.random.default_rng(0), {}
    for split, count in splits.items():
        for video in (f"{split}{number}" for number in range(count)):
            labels = np.resize(rng.permutation(12).repeat(run_length), scenes)
            write_scenes(folder / f"{video}.mp4", labels, rng.random(scenes) < hidden)
            tables.setdefault(split, []).extend(
                [video, start_of(scene), VERBS[label // 4], NOUNS[label % 4]]
                for scene, label in enumerate(labels)
            )
    for split, rows in tables.items():
        write_rows(
            folder / "annotations" / f"{split}.csv", ["video", "start", "verb", "noun"], rows
        )
        joined = [[video, start, f"{verb} {noun}"] for video, start, verb, noun in rows]
        write_rows(folder / "one_label" / f"{split}.csv", ["video", "start", "label"], joined)
    return folder


def write_rows(path, header, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def read_rows(path):
    header, *rows = csv.reader(path.read_text().splitlines())
    return header, rows
