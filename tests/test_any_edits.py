"""After any edits and commands, a result is refused, or is that of a clean run."""

import json
import os
import random
import shutil
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tapjepa import TapJepaError
from tests import colours
from tests.conftest import copy_of
from tests.toys import Toy, cli, flip_a_bit, make_checkpoint, sets

SEQUENCES = int(os.environ.get("TAPJEPA_SEQUENCES", 24))
ASKS_FOR_A_MISSING_RUN = 58
SPLITS = {"train": 2, "validation": 2, "test": 1}
VIDEOS = ["train0", "train1", "validation0", "validation1", "test0"]
SETTINGS = (
    "cache.draws=0",
    "probe.blocks=1",
    "probe.replicas=1",
    "train.epochs=2",
    "train.holdout=0.5",
)


@pytest.fixture(scope="module")
def small(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("small")
    data = colours.make_colours(folder / "data", scenes=4, splits=SPLITS)
    toy = Toy(data, folder / "work", checkpoint, SETTINGS)
    cli(*toy.extract())
    cli(*toy.train())
    return toy


class User:
    """Changes the inputs and the work folder at random, and types commands."""

    def __init__(self, toy, seed):
        self.toy, self.rng = toy, random.Random(seed)
        self.draws, self.skipped, self.replaced, self.run = 0, set(), set(), "default"

    def replace_a_video(self):
        self.replaced.add(video := self.rng.choice(VIDEOS))
        colours.write_scenes(self.toy.video(video), self.rng.sample(range(12), 4))

    def change_a_label(self):
        path = self.toy.annotations / self.rng.choice(["train.csv", "validation.csv"])
        header, rows = colours.read_rows(path)
        self.rng.choice(rows)[3] = self.rng.choice(colours.NOUNS)
        colours.write_rows(path, header, rows)

    def change_the_weights(self):
        other = make_checkpoint(self.toy.data / "other.pt", seed=self.rng.randrange(2))
        self.toy = replace(self.toy, checkpoint=other)
        if self.rng.random() < 0.8:
            self.delete_the_tokens()

    def delete_the_tokens(self):
        shutil.rmtree(self.toy.work / "tokens.zarr", ignore_errors=True)

    def add_a_draw(self):
        self.draws += 1

    def skip_or_unskip(self):
        self.skipped ^= {self.rng.choice(VIDEOS[1:])}

    def stored_file(self):
        """Each kind of file is as likely as any other, though there are many more chunks."""
        pattern = self.rng.choice(["*.json", ".*.spare", "c.*", "*.npy", "*.safetensors"])
        return self.rng.choice(sorted(self.toy.work.rglob(pattern)) or [None])

    def flip_a_bit(self):
        if path := self.stored_file():
            flip_a_bit(path, self.rng.random(), self.rng.randrange(8))

    def delete_a_file(self):
        if path := self.stored_file():
            path.unlink()

    def extract(self, redo=False):
        flags = [f"--skip-video={video}" for video in self.skipped]
        flags += [f"--redo={video}" for video in self.replaced - self.skipped if redo]
        cli(*self.toy.extract(f"cache.draws={self.draws}"), *flags)

    def redo(self):
        self.extract(redo=True)

    def verify(self):
        self.toy.verify()

    def train(self):
        cli(*self.toy.train(), "--run", self.run)

    def train_a_new_run(self):
        self.run += "2"
        self.train()

    def scores(self, toy, run):
        results = toy.submit("--run", run, *sets("fusion.balance=off"))["results"]
        return {
            (i, f, k): v
            for i, entry in results.items()
            for f in ("verb", "noun")
            for k, v in entry[f].items()
        }

    def clean_scores(self):
        """With the run's own settings, among which are the videos that it left out."""
        stored = json.loads((self.toy.work / "runs" / self.run / "run.json").read_text())
        clean = replace(self.toy, work=self.toy.work.with_name("clean"))
        extract = clean.extract(f"cache.draws={stored['recipe']['cache']['draws']}")
        for skipped in (stored["left_out_videos"], self.skipped):
            cli(*extract, *(f"--skip-video={video}" for video in skipped))
            cli(*clean.train())
        return self.scores(clean, "default")


EDITS = [
    *(User.replace_a_video, User.change_a_label, User.change_the_weights, User.delete_the_tokens),
    *(User.add_a_draw, User.skip_or_unskip, User.flip_a_bit, User.delete_a_file),
]
COMMANDS = [User.extract, User.redo, User.verify, User.train, User.train_a_new_run]


@pytest.mark.parametrize("seed", sorted({*range(SEQUENCES), ASKS_FOR_A_MISSING_RUN}))
def test_any_sequence_ends_in_a_refusal_or_in_the_clean_result(small, tmp_path, no_workers, seed):
    user = User(copy_of(small, tmp_path), seed)
    for _ in range(user.rng.randint(1, 4)):
        user.rng.choice(EDITS)(user)
        for command in user.rng.choices(COMMANDS, k=user.rng.randrange(3)):
            with suppress(TapJepaError):
                command(user)
    for command in (User.verify, User.train) if user.rng.random() < 0.5 else ():
        with suppress(TapJepaError):
            command(user)
    try:
        # Until it has been extracted, the work folder knows nothing of an edit.
        user.extract(redo=user.rng.random() < 0.8)
        if user.rng.random() < 0.7:
            user.rng.choice([user.train, user.train_a_new_run])()
        ours = user.scores(user.toy, user.run)
    except TapJepaError as refusal:
        print("Refused:", refusal)
        advice = ("`tapjepa", "--", "Delete", "Go back", "Restore", "Raise")
        assert any(words in str(refusal) for words in advice), refusal  # noqa: PT017
        return
    clean = user.clean_scores()
    shared = ours.keys() & clean.keys()
    assert shared == ours.keys()
    # Scoring again with a probe that was saved in fp16 moves a score by up to about 0.0005.
    assert np.abs([ours[key] - clean[key] for key in shared]).max() < 0.002
