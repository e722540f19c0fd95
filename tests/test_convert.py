"""`tapjepa convert`, from label files as tools and people write them."""

import csv
import os
import tempfile
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapjepa import TapJepaError
from tapjepa.core.data import tables
from tapjepa.core.data.folder import read_annotations
from tests.toys import files_in, printed, spawn

HEADER = "video,start,stop,label\n"
EXPECTED = HEADER + "cam1,0.2,0.5,open door\ncam1,0.5,0.6,shut\n"
"""What every form below gives, with frames at 10 fps."""
FRAMES = 2 * ["background"] + 3 * ["open door"] + ["shut"] + 2 * ["background"]
LIST = "\n".join(FRAMES) + "\n"
NUMBERED = "--column start=1 --column stop=2 --column label=3"


def convert(folder, files, flags):
    """The summary, and the folder that was written."""
    (source := folder / "labels").mkdir(exist_ok=True)
    for name, text in files.items():
        (source / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    flags = flags.split() if isinstance(flags, str) else flags
    return printed("convert", source, "--out", folder / "out", *flags), folder / "out"


def train_csv(folder, text, flags):
    return (convert(folder, {"cam1.txt": text}, flags)[1] / "train.csv").read_text()


FORMS = {
    "a list": (LIST, "--fps 10"),
    "a list under a header": ("Phase\n" + LIST, "--fps 10 --column label=Phase"),
    "a list under our header": ("label\n" + LIST, "--fps 10"),
    "a list with its own background": (
        LIST.replace("background", "SIL"),
        "--fps 10 --background SIL",
    ),
    "a list with empty lines for no action": (
        LIST.replace("background", ""),
        "--fps 10 --background=",
    ),
    "a list from a spreadsheet": ("".join(f'"{label}";\n' for label in FRAMES), "--fps 10"),
    "numbered frames, as Cholec80": (
        "Frame\tPhase\n" + "".join(f"{n}\t{label}\n" for n, label in enumerate(FRAMES)),
        "--fps 10 --column label=Phase",
    ),
    "every 5th frame from 1, backwards": (
        "".join(f"{5 * n + 1},{label}\n" for n, label in reversed(list(enumerate(FRAMES)))),
        "--fps 50 --first-frame 1 --column frame=1 --column label=2",
    ),
    "spaces, as JIGSAWS": ("2 5 open door \n5  6 shut \n", f"--unit frames --fps 10 {NUMBERED}"),
    "frames from 1": (
        "3 6 open door\n6 7 shut\n",
        f"--unit frames --fps 10 --first-frame 1 {NUMBERED}",
    ),
    "spaces under a header": ('start end label \n.2 .5 "open door"\n.5 .6 shut', "--unit s"),
    "spaces and decimal commas": ("0,2 0,5 open door\n0,5 0,6 shut\n", f"--unit s {NUMBERED}"),
    "semicolons and decimal commas": ("0,2;0,5;open door\n0,5;0,6;shut", f"--unit s {NUMBERED}"),
    "commas and spaces": ("200, 500, open door\n500, 600, shut\n", f"--unit ms {NUMBERED}"),
    "empty cells and clock times, as ELAN": (
        "tier\t\t00:00:00.200\t00:00:00.500\topen door\ntier\t\t00:00:00.500\t00:00:00.600\tshut\n",
        "--column start=3 --column stop=4 --column label=5",
    ),
    "padded frames, as Assembly101": (
        "id,video,start_frame,end_frame,action_cls\n"
        "1,cam1,000000006,000000015,open door\n2,cam1,000000015,000000018,shut\n",
        "--unit frames --fps 30 --column start=start_frame --column stop=end_frame "
        "--column label=action_cls",
    ),
    "a title and paths, as BORIS": (
        "My study\n\nMedia file\tBehavior\tStart (s)\tStop (s)\n"
        "/home/me/cam1\tshut\t0.500\t0.600\n/home/me/cam1\topen door\t0.200\t0.500\n"
        "/home/me/cam1\tBackground\t0.600\t0.800\n",
        [
            *("--unit", "s", "--rename", ".*/", "", "--column", "video=Media file"),
            *("--column=start=Start (s)", "--column=stop=Stop (s)", "--column=label=Behavior"),
        ],
    ),
}
SAVED = {
    "clean": lambda text: text,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
    "an old Mac": lambda text: text.replace("\n", "\r").rstrip("\r"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_file(tmp_path, form, saved):
    text, flags = FORMS[form]
    assert train_csv(tmp_path, SAVED[saved](text), flags) == EXPECTED


@given(
    st.lists(st.sampled_from(["background", "take", "put down", "7"]), max_size=40),
    st.sampled_from(["15", "29.97", "30000/1001", "0.5"]),
    st.booleans(),
)
def test_the_actions_give_each_frame_its_label_back(labels, fps, has_frame_numbers):
    labels = [*labels, "take"]
    text, flags = "\n".join(labels), "--column label=1"
    if has_frame_numbers:
        text, flags = "frame;label\n" + "".join(f"{n};{x}\n" for n, x in enumerate(labels)), ""
    with tempfile.TemporaryDirectory() as folder:
        written = train_csv(Path(folder), text, f"--fps {fps} {flags}")
    rows = list(csv.DictReader(written.splitlines()))
    painted, rate = ["background"] * len(labels), Fraction(fps)
    for row in rows:
        start, stop = (Fraction(row[column]) * rate for column in ("start", "stop"))
        assert 0 <= round(start) - start < rate / 10**6
        painted[round(start) : round(stop)] = [row["label"]] * (round(stop) - round(start))
    assert painted == labels
    assert len(rows) == sum(label != "background" for label, _ in groupby(labels))


def test_patterns_name_the_videos_and_hold_out_participants(tmp_path):
    files = {f"{name}-phase.txt": LIST for name in ("ann_1", "ann_2", "bo_1")}
    files |= {".DS_Store": b"\xff", "._bo_1-phase.txt": b"\xff", "notes.pdf": b"\xff"}
    flags = r"--fps 10 --participant ([a-z]+)_ --rename (.+)_(.)-phase \1/take\2 --validation bo"
    train, validation = read_annotations(convert(tmp_path, files, flags)[1]).splits.values()
    assert train.video_ids == ["ann/take1", "ann/take1", "ann/take2", "ann/take2"]
    assert (train.participant_ids, validation.participant_ids) == (4 * ["ann"], 2 * ["bo"])


@pytest.mark.parametrize("header", ["", "frame,label\n"])
def test_differences_that_cannot_be_seen_do_not_split_an_action(tmp_path, header):
    labels = ["le café", "le cafe\u0301", " le  café "]
    text = header + "".join(f"{n},{x}\n" if header else f"{x}\n" for n, x in enumerate(labels))
    assert train_csv(tmp_path, text, "--fps 1") == HEADER + "cam1,0,3,le café\n"


def test_a_terminal_that_lacks_a_letter_still_gets_the_summary(tmp_path):
    (tmp_path / "a.txt").write_text("café\ncafé\n")
    arguments = "convert", tmp_path, "--out", tmp_path / "out", "--fps", 1
    assert (
        r"caf\xe9 (1)" in spawn(*arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    )


def test_one_table_may_hold_the_frames_of_several_videos(tmp_path):
    text = "video,frame,label\na,0,x\nb,0,x\na,1,x\nb,1,y\n"
    assert train_csv(tmp_path, text, "--fps 1") == HEADER + "a,0,2,x\nb,0,1,x\nb,1,2,y\n"


def test_verbs_nouns_and_participants_are_kept_and_stops_may_be_missing(tmp_path):
    flags = "--unit s --column verb=V --column noun=N --column participant=Who"
    assert (
        train_csv(tmp_path, "Who,start,V,N\nann,1,open,door\n", flags)
        == "video,start,stop,verb,noun,participant\ncam1,1,,open,door,ann\n"
    )


def test_the_summary_shows_what_was_understood(tmp_path):
    files = {"a.txt": LIST, "b.txt": 50 * "shut\n"}
    summary = " ".join(convert(tmp_path, files, "--fps 10")[0].split())
    assert "Wrote 3 actions" in summary
    assert "2 videos a, b 2 classes shut (2), open door (1) No action background (2)" in summary
    assert "typically 0.30 s, from 0.10 to 5.00 s" in summary
    assert summary.endswith("video start stop label a 0.2 0.5 open door a 0.5 0.6 shut b 0 5 shut")


def test_names_stay_text_in_a_spreadsheet_and_are_read_back_as_they_were(tmp_path):
    _, out = convert(tmp_path, {"-aB3.txt": "=1+1\n=1+1\n"}, "--fps 1")
    assert (out / "train.csv").read_text() == HEADER + "'-aB3,0,2,'=1+1\n"
    annotations = read_annotations(out)
    assert (annotations.video_ids, annotations.space.names) == ({"-aB3"}, {"action": ["=1+1"]})


def test_nothing_is_overwritten_and_the_same_command_may_run_again(tmp_path):
    assert train_csv(tmp_path, LIST, "--fps 10") == train_csv(tmp_path, LIST, "--fps 10")
    with pytest.raises(TapJepaError, match=r"train\.csv exists"):
        train_csv(tmp_path, LIST, "--fps 20")
    assert files_in(tmp_path / "out") == {"train.csv": EXPECTED.encode()}


TABLE = "start,stop,label\n1,2,open\n"
REFUSED = [
    (LIST, "", "never guessed.*--fps"),
    (TABLE, "", "row 2: start '1' needs --unit"),
    (TABLE, "--fps 30", "needs --unit"),
    (TABLE, "--unit frames", "never guessed.*--fps"),
    (LIST, "--fps 0", "--fps takes"),
    (LIST, "--fps 1e-9", "past the limit"),
    ("\n\n", "--fps 10", "is empty"),
    (LIST.encode("utf-16"), "--fps 10", "not UTF-8"),
    ("background\n", "--fps 10", "no action"),
    ("Phase\n" + LIST, "--fps 10", "row 1: no other line has 'Phase'"),
    (LIST, "--fps 10 --column label=Phase", "under the header phase"),
    (LIST.replace("shut", ""), "--fps 10", "row 6: it has no label"),
    (LIST.replace("shut", "Open door"), "--fps 10", "row 6.*differs from 'open door'"),
    (LIST.replace("shut", "#N/A"), "--fps 10", "row 6.*a spreadsheet's error"),
    ('a\na\n"two\nlines"\n', "--fps 10", "row 3.*not one label"),
    ("participant,start,label\nAnn,1,a\nann,2,a\n", "--unit s", "'ann' differs from 'Ann'"),
    ("80 219 G1\n", "--fps 30", "row 1: '80 219 G1' is not one label"),
    ("Begin,Behavior\n1,open\n", "--fps 30 --column label=Behavior", "is not one label"),
    ("frame,label\n0,a\n1,a\n5,a\n", "--fps 10", "row 4: its frame is 4 after"),
    ("frame,label\n0,a\n1,a\n1,b\n", "--fps 10", "row 4: its frame is 0 after"),
    ("frame,label\n0,a\n", "--fps 10 --first-frame 1", "before --first-frame 1"),
    ("start,label\n1.5,a\n", "--unit frames --fps 10", "not a whole number"),
    ("start,label\n1.000,a\n", "--unit frames --fps 10", "thousands separator"),
    ("start;label\n1,300;a\n", "--unit ms", "thousands separator"),
    ("start;label\n2.5;a\n1,300;a\n", "--unit s", "thousands separator"),
    ("start,label\n0:00:01,a\n", "--unit ms", "not a number"),
    ("start,stop,label\n5,2,a\n", "--unit s", "row 2: it stops at 2 s.*duration"),
    ("start,label,Status\n1,a,START\n2,a,STOP\n", "--unit s", "both starts and stops"),
    ("start,label,split\n1,a,train\n2,a,test\n", "--unit s", "several splits"),
    ("Start time, Label\n1, open door\n", "--unit s", "no header row.*It begins 'Start time"),
    ("Start time\tLabel\n1\topen door\n", "--unit s", "no header row"),
    ("1,2,open\n3,4,cut, slice\n", f"--unit s {NUMBERED}", "row 2: 4 cells"),
    ("1,5 open\n", "--unit s --column start=1 --column label=2", "commas or spaces"),
    (TABLE, f"--unit s {NUMBERED}", "row 1: column 1 'start'"),
    ("1,2\n", f"--unit s {NUMBERED}", "rows of 3 cells"),
    (TABLE, "--unit s --column start=1", "no number: label"),
    (TABLE, "--unit s --column start=0", "a number from 1"),
    (TABLE, "--unit s --column begin=start", "OURS is one of"),
    (TABLE, "--unit s --column verb=label", "both verb and noun"),
    ("video,start,label\n/home/a.mp4,1,x\n", "--unit s", "row 2: video '/home/a.mp4'"),
    (TABLE, "--unit s --participant P(.)", "'cam1' does not match --participant"),
    (TABLE, "--unit s --rename x y", "'cam1' does not match --rename"),
    (TABLE, r"--unit s --rename cam \1", "not a usable regular expression"),
    (TABLE, "--unit s --validation C", "Give them with --participant"),
    (TABLE, "--unit s --participant cam --validation C", "participants cam, not C"),
]


@pytest.mark.parametrize(("text", "flags", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_could_be_misread_is_refused_with_its_cause(tmp_path, text, flags, message):
    with pytest.raises(TapJepaError, match=message):
        train_csv(tmp_path, text, flags)
    assert not (tmp_path / "out").exists()


def test_two_files_for_one_video_are_refused(tmp_path):
    with pytest.raises(TapJepaError, match=r"cam1\.csv and .*cam1\.txt both label the video cam1"):
        convert(tmp_path, {"cam1.txt": LIST, "cam1.csv": LIST}, "--fps 10")


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", len(LIST) - 1)
    with pytest.raises(TapJepaError, match="over the limit"):
        train_csv(tmp_path, LIST, "--fps 10")
