"""After any edits, commands and kills, a result is refused, or is that of a clean start."""

import json
import os
import random
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tapjepa import TapJepaError
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tests import colours
from tests.conftest import copy_of
from tests.jobs import survives
from tests.toys import (
    Toy,
    assert_has_clean_tokens,
    cli,
    flip_a_bit,
    make_checkpoint,
    read_with_plain_zarr,
    sets,
    tokens_of,
)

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


class Annotator:
    """Edits rows and videos at random. Each row is [split, id, video, start, verb, noun]."""

    def __init__(self, toy, seed):
        self.toy, self.rng, self.count, self.settings = toy, random.Random(seed), 0, []
        self.rows, self.deleted = [], []
        for split in SPLITS:
            for video, start, *label in colours.read_rows(toy.annotations / f"{split}.csv")[1]:
                self.rows.append([split, f"{video}@{start}", video, float(start), *label])

    def new_id(self, video):
        self.count += 1
        return f"{video}@new{self.count}"

    def some_row(self):
        """The first two stay as they are, so that there is always something to train on."""
        return self.rng.choice(self.rows[2:])

    def add_a_row(self):
        """Often at the time of another row."""
        split, _, video, start, *label = self.some_row()
        self.rows.append([split, self.new_id(video), video, self.rng.choice([start, 2.5]), *label])

    def delete_a_row(self):
        if len(self.rows) > 3:
            self.rows.remove(row := self.some_row())
            self.deleted.append(row)

    def put_a_row_back(self):
        self.rows += self.deleted[-1:]
        del self.deleted[-1:]

    def retime_a_row(self):
        self.some_row()[3] = self.rng.choice([1.875, 2.25, 2.875, 3.5])

    def rename_a_row(self):
        row = self.some_row()
        row[1] = self.new_id(row[2])

    def move_a_row(self):
        self.some_row()[0] = self.rng.choice(["train", "validation"])

    def add_a_video(self):
        video, split = f"extra{self.count}", self.rng.choice(list(SPLITS))
        colours.write_scenes(self.toy.video(video), self.rng.sample(range(12), 4))
        self.rows += [[split, self.new_id(video), video, start, "add", "box"] for start in (2, 3)]

    def move_a_video(self):
        video, split = self.some_row()[2], self.rng.choice(list(SPLITS))
        for row in self.rows[2:]:
            row[0] = split if row[2] == video else row[0]

    def delete_a_video(self):
        video = self.some_row()[2]
        self.rows[2:] = [row for row in self.rows[2:] if row[2] != video] or self.rows[2:]

    def add_views(self):
        self.settings += self.rng.choice(
            [["cache.draws=1"], ["history.enabled=true", "history.stride=1"]]
        )

    def lose_a_clip(self):
        if chunks := sorted(self.toy.work.rglob("c.*.0")):
            self.rng.choice(chunks).unlink()

    def extract(self, *flags):
        for split in SPLITS:
            # Test rows have no labels, which lets them start with a row of train.
            rows = [row[1 : 4 if split == "test" else 6] for row in self.rows if row[0] == split]
            header = ["id", "video", "start", "verb", "noun"]
            colours.write_rows(self.toy.annotations / f"{split}.csv", header, rows)
        cli(*self.toy.extract(*self.settings), *flags)


ROW_EDITS = [
    *(Annotator.add_a_row, Annotator.delete_a_row, Annotator.put_a_row_back),
    *(Annotator.retime_a_row, Annotator.rename_a_row, Annotator.move_a_row),
    *(Annotator.add_a_video, Annotator.move_a_video, Annotator.delete_a_video),
    *(Annotator.add_views, Annotator.lose_a_clip),
]


def clips_on_disk(toy):
    """What each chunk says of itself, with no word from the store's index."""
    record = json.loads((toy.work / "tokens.zarr/zarr.json").read_text())["attributes"]["record"]
    clips = []
    for path in toy.work.rglob("c.*.0"):
        fields = np.fromfile(path, np.dtype([tuple(field) for field in record]), count=1)[0]
        clips.append(
            identity(fields["narration_id"].decode(), fields["start_seconds"], path.parent.name)
        )
    return clips


def identity(name, seconds, view):
    video = name.split("@")[view.startswith("scan")]
    return video, float(seconds), view, name if view.startswith("draw") else None


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_any_edits_of_rows_extract_only_what_is_lacking(
    small, tmp_path, no_workers, monkeypatch, seed
):
    user, encoded, records = Annotator(copy_of(small, tmp_path), seed), [], Tokenizer.records
    toy, figures = user.toy, user.toy.compare()

    def watched(tokenizer, clips):
        for record in records(tokenizer, clips):
            clip = record.clip.key
            encoded.append(identity(clip.action_id, clip.start_ns / 1e9, clip.view.name))
            yield record

    monkeypatch.setattr(Tokenizer, "records", watched)
    for rounds_left in reversed(range(user.rng.randint(1, 4))):
        for edit in user.rng.choices(ROW_EDITS, k=user.rng.randint(1, 4)):
            edit(user)
        flags = ["--prune", "--yes"] * (user.rng.random() < 0.4)
        before = clips_on_disk(toy)
        encoded.clear()
        is_killed = rounds_left and user.rng.random() < 0.6
        survives(user.rng.randrange(16) if is_killed else 9999, partial(user.extract, *flags))
        assert len(set(encoded)) == len(encoded)
        assert set(encoded).isdisjoint(before)
        assert flags or set(before) <= set(clips_on_disk(toy))
        assert toy.compare() == figures

    toy.verify()
    clean = assert_has_clean_tokens(toy, *user.settings)
    for (split, name, draw), tokens in user.rng.sample(list(tokens_of(toy).items()), 3):
        if draw is None:
            assert read_with_plain_zarr(toy, split, name)["encoder"] == pytest.approx(
                tokens[:8], abs=1e-5
            )
    shutil.rmtree(toy.work / "runs")
    user.extract("--prune", "--yes")
    assert sorted(clips_on_disk(toy), key=str) == sorted(clips_on_disk(clean), key=str)
