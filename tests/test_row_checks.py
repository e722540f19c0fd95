"""What is wrong with the rows is found before any clip is made."""

import re

import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tests import own_datasets
from tests.own_datasets import FPS, put_video
from tests.toys import cli

own = own_datasets.own

STARTS = (6, 12, 18, 27, 33, 39)
UNITS = {"frames": FPS, "milliseconds": 1000, "minutes": 1 / 60}
BOTH = pytest.mark.parametrize("verb", ["check", "extract"])
LISTED_OR_NOT = pytest.mark.parametrize("listed", [False, True], ids=["unlisted", "listed"])
WITH_STOPS = ("video", "start", "stop")


def units_named(message):
    return [unit for unit in UNITS if unit in message]


@BOTH
@LISTED_OR_NOT
def test_a_row_past_the_end_is_named_and_the_video_is_not_blamed(own, capsys, verb, listed):
    put_video(own.data / "cam.mp4")
    if listed:
        own.list_lengths(cam=42)
    own.rows(("cam", 5), ("cam", 410), ("cam", 20))
    message = own.refusal(verb)
    assert "train.csv, row 3: cam@410 starts at 410 s, past the end of cam at 42.00 s" in message
    assert units_named(message) == []
    assert "Bad video" not in capsys.readouterr().err


@pytest.mark.parametrize("history", ["false", "true"])
def test_a_row_past_the_end_costs_only_its_own_clips(own, capsys, history):
    put_video(own.data / "cam.mp4")
    own.rows(("cam", 5), ("cam", 20))
    own.rows(("cam", 9), ("cam", 410), ("cam", 30), name="validation")
    assert "row 3" in own.refusal("extract", f"--set=history.enabled={history}")
    log = capsys.readouterr().err
    assert "Bad video" not in log
    assert log.index("cam@410") < log.index("Extracted")
    assert max(tapjepa.open_tokens(own.work, "validation").read("cam@30").frame_times) == 29
    assert not TokenStore(Work.open(own.work)).header.videos["cam"].faulty


def test_a_row_just_past_the_end_is_refused_only_if_a_clip_would_pass_it(own):
    put_video(own.data / "cam.mp4")
    own.rows(("cam", 5), ("cam", 42.9))
    assert "row 3" in own.refusal("check", "--set=clip.gap=0.5")
    own.run("extract")


def test_a_video_that_is_cut_short_suggests_no_unit_and_can_be_skipped(own):
    put_video(own.data / "cam.mp4")
    put_video(own.data / "short.mp4", seconds=8)
    own.rows(*((video, start + 0.5) for video in ("cam", "short") for start in STARTS))
    message = own.refusal("extract")
    assert units_named(message) == []
    assert "(5 rows in all)" in message
    assert "`--skip-video short`" in message
    own.run("extract", "--skip-video=short")


@BOTH
@LISTED_OR_NOT
@pytest.mark.parametrize("unit", UNITS)
def test_times_in_another_unit_are_refused_by_its_name(own, verb, listed, unit):
    put_video(own.data / "cam.mp4")
    if listed:
        own.list_lengths(cam=42)
    own.rows(*(("cam", f"{start * UNITS[unit]:g}") for start in STARTS))
    assert units_named(own.refusal(verb)) == [unit]
    assert not own.work.joinpath("tokens.zarr").exists()


def test_frames_are_refused_though_most_would_pass_for_seconds(own):
    put_video(own.data / "cam.mp4")
    own.rows(*(("cam", frame) for frame in (10, 15, 20, 25, 30, 60, 90, 120)))
    assert units_named(own.refusal("extract")) == ["frames"]


def test_one_file_may_have_another_unit_than_the_rest(own):
    put_video(own.data / "a.mp4")
    put_video(own.data / "b.mp4", tint=1)
    own.rows(*(("a", start) for start in STARTS))
    own.rows(("b", 0.5), name="validation")
    assert re.search("validation.csv.*minutes", own.refusal("extract"))


@pytest.mark.parametrize(
    ("starts", "listed", "units"),
    [
        ([20_000, 23_000, 400_000], None, ["milliseconds"]),
        ([20_000, 23_000, 400_000], 500, ["milliseconds"]),
        ([399_800, 399_900, 400_000], None, ["frames"]),
        ([100_000, 200_000, 400_000], 90_000, ["frames"]),
        ([20, 23, 400_000], None, []),
    ],
)
def test_times_past_the_limit_are_refused_with_their_unit(own, starts, listed, units):
    if listed:
        own.list_lengths(cam=listed)
    own.rows(*(("cam", start) for start in starts))
    message = own.refusal("check")
    assert "row 4: " in message
    assert units_named(message) == units


def check_without_videos(toy):
    cli("check", "--annotations", toy.annotations, "--work", toy.work)


@pytest.mark.parametrize(
    "rows",
    [
        [("a", start, "") for start in (2, 3, 4, 5)],
        [("a", 2, ""), ("b", 4.5, "")],
        [("a", start, start + 2) for start in (2, 2.5, 3, 3.5)],
        [("a", start, start + 0.04) for start in (2, 2.5, 3, 300)],
        [("a", start, "") for start in ("0:00:02", 2.5, 3, 3.5)],
    ],
    ids=["early", "one a video", "early and overlapping", "brief", "said to be seconds"],
)
def test_right_times_are_not_taken_for_minutes(own, rows):
    own.list_lengths(a=600, b=600)
    own.rows(*rows, header=WITH_STOPS)
    check_without_videos(own)


def test_sparse_actions_in_minutes_are_refused_by_their_stops_and_else_doubted(own, capsys):
    own.list_lengths(a=600)
    own.rows(("a", 2, 2.05), ("a", 5, 5.1), ("a", 9, 9.05), header=WITH_STOPS)
    with pytest.raises(TapJepaError, match=r"in minutes would fit.*with colons"):
        check_without_videos(own)
    own.rows(("a", 2), ("a", 5), ("a", 9))
    check_without_videos(own)
    assert "in minutes would fit" in capsys.readouterr().err


def test_copies_are_named_with_their_splits_even_once_a_video_is_deleted(own, capsys):
    first = put_video(own.data / "a.mp4")
    put_video(own.data / "b.mp4", tint=1)
    put_video(own.data / "c.mov")
    own.rows(("a", 5), ("b", 5))
    own.rows(("c", 9), name="validation")
    for verb in "extract", "check", "extract":
        own.run(verb)
        assert "content: a (train) = c (validation).\n" in capsys.readouterr().err
        first.unlink(missing_ok=True)


@BOTH
def test_repeated_rows_are_counted(own, capsys, verb):
    put_video(own.data / "cam.mp4")
    own.rows(("cam", 5), ("cam", 5))
    cli(*own.extract(verb="check"))
    assert "is repeated" not in capsys.readouterr().err
    own.rows(*[("cam", start) for start in STARTS] * 2)
    own.run(verb)
    assert re.search(r"row 8: .* 6 s in cam is repeated.*6 rows in all", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("train", "x{n},cam,1{n},{n},a"),
        ("train", "x{n},cam,soon,,a"),
        ("train", "good,cam,{n},,a"),
        ("train", "x{n},cam,{n},,a,more"),
        ("train", "x{n},cam,{n},,A"),
        ("train", 'x{n},cam,"1,00{n}",,a'),
        ("train", "x{n},cam,100{n},,a"),
        ("test", "t{n},cam,9{n},,a"),
        ("test", "x{n},cam,2{n},,a"),
    ],
)
def test_the_first_few_faulty_rows_are_named_with_their_count(own, name, row):
    own.list_lengths(cam=100)
    header = "id,video,start,stop,label\ngood,cam,0.5,,a\n"
    train = "".join(f"t{n},cam,2{n},,a\n" for n in range(7))
    (own.annotations / "train.csv").write_text(header + train)
    first = header if name == "train" else header.replace("good,cam,0.5", "fine,cam,0.7")
    rows = "\n".join(row.format(n=n) for n in range(7))
    (own.annotations / f"{name}.csv").write_text(first + rows)
    with pytest.raises(TapJepaError, match=r"row 3: .*row 4: .*row 5: .*4 more \(7 rows in all\)"):
        read_annotations(own.annotations)
