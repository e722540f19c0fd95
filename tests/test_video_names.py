"""Any file name, in any folder, names its own video and no other."""

import re
import shlex
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.data.names import id_meant
from tapjepa.core.errors import VideoError
from tapjepa.extract.video.sources.source import find_sources, first_whole
from tests import own_datasets, videos
from tests.own_datasets import FPS, OwnToy, put_video

own = own_datasets.own

NAMES = [
    *("-aB3xYz_01Q", "रसोई_1", "ครัว1", "Onions [aB3]", "trial 1, left", "03:04:05"),
    *("9.41\u202fAM", "it's $(here) *", "<b>=1", "long" * 60, "red\x1b[31m"),
]


def read_from(toy, *cells, roots=None):
    """The file that each cell's video is read from, below the data folder."""
    toy.rows(*((cell, 2 + row) for row, cell in enumerate(cells)))
    annotations = read_annotations(toy.annotations)
    train = annotations.splits["train"]
    found = find_sources(roots or [toy.data], annotations.video_ids, annotations)
    in_order = (train.video_ids[row] for row in train.start_ns.argsort())
    paths = (next(first_whole(found[video], videos.idle)).path for video in in_order)
    return [str(path.relative_to(toy.data)) for path in paths]


def put_different(toy, *names):
    for tint, name in enumerate(names):
        put_video(toy.data / name, tint, seconds=4)


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="/\0\r"), min_size=1, max_size=12)
        | st.sampled_from([*NAMES, "küche_1", "부엌", "a.mov", "flow", ".hidden"]),
        min_size=1,
        max_size=3,
    ).filter(lambda parts: not {part.strip() for part in parts} & {"", ".", ".."}),
    st.lists(st.sampled_from(["NFC", "NFD"]), min_size=2, max_size=2),
)
def test_any_path_names_its_file_in_either_unicode_form(tmp_path_factory, parts, forms):
    toy = OwnToy(tmp_path_factory.mktemp("names"), None, None)
    on_disk, in_table = (unicodedata.normalize(form, "/".join(parts) + ".mp4") for form in forms)
    put_different(toy, on_disk, "another.mp4")
    assert read_from(toy, in_table) == [on_disk]


def test_odd_names_are_extracted_and_read_back(own):
    put_different(own, *(f"{name}.mp4" for name in NAMES))
    own.rows(*((name, start) for name in NAMES for start in (2, 3)))
    own.run("extract")
    own.verify()
    tokens = tapjepa.open_tokens(own.work, "train")
    for name in NAMES[:-1]:
        assert max(tokens.read(f"{name}@3").frame_times) == 2


@pytest.mark.parametrize("name", ["-aB3", "it's $(here) *", "red\x1b[31m"])
def test_a_suggested_flag_can_be_pasted(own, capsys, name):
    put_different(own, "cam.mp4")
    own.rows(("cam", 2), (name, 2))
    message = own.refusal("check")
    assert "\x1b" not in message + capsys.readouterr().err
    flag = shlex.split(re.search("`(--skip-video.*)`", message)[1])
    assert not flag[-1].startswith("-a")
    own.run("check", *flag)


def test_a_flag_may_name_a_video_as_its_file_is_named():
    ids = {"küche", "a.mp4", "a"}
    given_names = ["ku\u0308che.MP4", "a.mp4", "a.mov", "b.mp4"]
    assert [id_meant(name, ids) for name in given_names] == ["küche", "a.mp4", "a", "b.mp4"]


def test_paths_tell_videos_of_one_name_apart(own):
    files = ["take0/cam1.mp4", "take1/cam1.mp4", "old/take0/cam1.mp4", "cam1.mp4"]
    put_different(own, *files)
    assert read_from(own, "take0/cam1", "take1/cam1.mp4", "old/take0/cam1", "cam1") == files
    assert read_from(own, "./cam1") == ["cam1.mp4"]
    assert read_from(own, "take0/cam1", roots=[own.data / "old"]) == [files[2]]


def test_a_path_names_frames_too(own):
    videos.write_folder(own.data / "take0/cam1", range(4 * FPS))
    videos.write_tar(own.data / "take1/cam1.tar", range(4 * FPS))
    videos.write_folder(own.data / "cam2.mp4", range(4 * FPS))
    own.list_lengths(**{"take0/cam1": 4, "take1/cam1": 4, "cam2": 4})
    found = read_from(own, "take0/cam1", "take1/cam1", "cam2.mp4")
    assert found == ["take0/cam1", "take1/cam1.tar", "cam2.mp4"]


@pytest.mark.parametrize("cell", ["../outside", "inner/../../outside.mp4", "{}/outside.mp4"])
def test_no_name_leads_out_of_the_roots(own, cell):
    put_different(own, "outside.mp4", "root/inner/cam.mp4")
    with pytest.raises(TapJepaError, match="a path starts below a --data folder"):
        read_from(own, cell.format(own.data), roots=[own.data / "root"])


@pytest.mark.parametrize(
    ("files", "cells"),
    [
        (["take0/cam1.mp4", "take1/cam1.mp4"], ["cam1"]),
        (["take0/cam1.mp4", "take1/cam1.mp4"], ["cam1.mp4"]),
        (["cam1.mov", "cam1.mp4"], ["cam1"]),
        (["cam1.mov", "cam1.mp4"], ["cam1.mov", "cam1.mp4"]),
    ],
)
def test_a_name_that_fits_two_videos_is_refused(own, files, cells):
    put_different(own, *files)
    with pytest.raises(VideoError, match=f"fits 2 different videos: .*{files[0]}, .*{files[1]}"):
        read_from(own, *cells)


def test_copies_frames_and_damaged_files_are_no_rivals(own):
    good = put_video(own.data / "b/cam.mp4")
    put_video(own.data / "c/cam.mov")
    videos.write_tar(own.data / "cam.tar", range(42 * FPS))
    for folder in "ad":
        put_video(own.data / folder / "cam.mp4").write_bytes(good.read_bytes()[:-500])
    own.list_lengths(cam=42)
    assert read_from(own, "cam") == ["b/cam.mp4"]


def test_the_named_file_is_read(own, capsys):
    put_different(own, "cam1.mov", "cam1.mp4", "cam1.vob")
    videos.write_tar(own.data / "cam1.tar", range(4 * FPS))
    own.list_lengths(cam1=4)
    for name in "cam1.mp4", "cam1.mov", "cam1.tar", "cam1.vob":
        assert read_from(own, name) == [name]
    assert read_from(own, "cam1.MP4") == ["cam1.mp4"]

    (own.data / "cam1.tar").unlink()
    (own.data / "cam1.vob").unlink()
    (own.data / "cam1.mp4").write_bytes(b"a partial download")
    with pytest.raises(VideoError, match=r"cam1\.mp4 is truncated"):
        read_from(own, "cam1.mp4")
    (own.data / "cam1.mp4").unlink()
    own.run("check")
    assert "no whole file has the ending" in capsys.readouterr().err


@pytest.mark.parametrize(("cell", "newcomer"), [("cam1", "a/cam1.mp4"), ("cam1.mp4", "cam1.mp4")])
def test_a_store_stays_with_its_source(own, capsys, cell, newcomer):
    put_video(own.data / "b/cam1.mov", seconds=4)
    own.rows((cell, 2), (cell, 3))
    own.run("extract")
    put_video(own.data / newcomer, tint=1, seconds=4)
    own.run("check")
    own.run("extract", "--set=cache.draws=1")
    assert "Extracted 2 clips" in capsys.readouterr().err.split("Extracting on")[-1]
