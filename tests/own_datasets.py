"""Tiny datasets of one's own, whose rows and files each test chooses."""

from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tapjepa import TapJepaError
from tests.colours import write_rows
from tests.toys import Toy, cli
from tests.videos import numbered, steady, write_video

FPS = 5


@cache
def video_bytes(tint, seconds):
    with TemporaryDirectory() as folder:
        picture = partial(numbered, tint=tint)
        return write_video(Path(folder, "v"), steady(FPS, seconds), picture=picture).read_bytes()


def put_video(path, tint=0, seconds=42):
    """Videos of one tint and length are byte-equal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(video_bytes(tint, seconds))
    return path


class OwnToy(Toy):
    def rows(self, *rows, name="train", header=("video", "start")):
        """Write a table. Actions get the labels a and b in turn."""
        if name != "videos":
            header, rows = [*header, "label"], [[*row, "ab"[n % 2]] for n, row in enumerate(rows)]
        write_rows(self.annotations / f"{name}.csv", header, rows)

    def list_lengths(self, **seconds):
        rows = ([video, length, FPS] for video, length in seconds.items())
        self.rows(*rows, name="videos", header=["video", "duration", "fps"])

    def run(self, verb, *flags):
        cli(*self.extract(verb=verb), *flags)

    def refusal(self, verb, *flags):
        """The error's message, without the folder whose name is that of the test."""
        with pytest.raises(TapJepaError) as caught:
            self.run(verb, *flags)
        return str(caught.value).replace(str(self.data), "data")


@pytest.fixture
def own(tmp_path, checkpoint, no_workers):
    (tmp_path / "data").mkdir()
    return OwnToy(tmp_path / "data", tmp_path / "work", checkpoint, ("cache.draws=0",))
