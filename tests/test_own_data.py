"""One's own dataset, as plain csv files."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.store.work import AnnotationsDocument
from tests.toys import cli, printed, printed_json, read_zip

CLEAN = (
    "video,start,stop,label\ncam1,12.5,14,open door\ncam1,3,,shut door\ncam2,1300.125,1301,café\n"
)


def read(folder, text, name="train.csv"):
    (folder / name).write_bytes(text.encode())
    return read_annotations(folder)


def test_a_plain_file_gives_exact_times_sorted_classes_and_ids_of_its_own(tmp_path):
    annotations = read(tmp_path, CLEAN + "cam1,3,,café\n")
    actions = annotations.splits["train"]
    assert annotations.space.names == {"action": ["café", "open door", "shut door"]}
    assert actions.ids == ["cam1@12.5", "cam1@3", "cam1@3(2)", "cam2@1300.125"]
    assert actions.start_ns.tolist() == [12_500_000_000, 3 * 10**9, 3 * 10**9, 1_300_125_000_000]
    assert actions.stop_ns.tolist() == [14 * 10**9, -1, -1, 1301 * 10**9]
    assert actions.labels["action"].tolist() == [1, 0, 2, 0]


AS_PEOPLE_SAVE_THEM = {
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title and empty rows": lambda text: "My study\n\n" + text.replace("\n", "\n,,,\n"),
    "capitalised header": lambda text: text.replace("video,start", "Video, Start "),
    "clock times": lambda text: text.replace("12.5", "0:00:12.50").replace(
        "1300.125", "00:21:40.125"
    ),
    "exponents": lambda text: text.replace("12.5", "1.25E+01"),
    "stray spaces": lambda text: text.replace("open door", " open\u00a0 door "),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "reversed rows": lambda text: "\n".join(text.splitlines()[:1] + text.splitlines()[:0:-1]),
}


@pytest.mark.parametrize("variant", AS_PEOPLE_SAVE_THEM)
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, variant):
    texts = (CLEAN, AS_PEOPLE_SAVE_THEM[variant](CLEAN))
    clean, saved = (AnnotationsDocument(annotations=read(tmp_path, t)).to_bytes() for t in texts)
    assert saved == clean


def test_an_ending_is_kept_apart_from_the_ids(tmp_path):
    annotations = read(tmp_path, CLEAN.replace("cam1", "cam1.MP4"))
    assert annotations.splits["train"].ids == ["cam1@12.5", "cam1@3", "cam2@1300.125"]
    assert annotations.video_ids == {"cam1", "cam2"}
    stored = tmp_path / "annotations.json"
    AnnotationsDocument(annotations=annotations).write(stored)
    assert AnnotationsDocument.read(stored).annotations.endings == {"cam1": [".MP4"]}
    assert str(tmp_path) not in stored.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12.5", "00:12.5", "row 2: start '00:12.5' is neither seconds"),
        ("12.5", "-1", "row 2: start '-1' is neither seconds"),
        ("12.5", "12,5", "row 2: 5 cells under 4 columns"),
        ("1300.125", '"1,300"', "row 4: start '1,300' may have a thousands separator"),
        ("12.5,14", "12.5,2", "row 2: it stops at 2.0 s, before it starts"),
        ("shut door", "", "row 3: label '' is not a name"),
        (
            "shut door",
            "Open Door",
            "row 3: label 'Open Door' differs from 'open door' only by case",
        ),
        ("shut door", "open door.", "row 3: label 'open door.' differs from 'open door' only"),
        ("shut door", "\uff4fpen door", "differs from 'open door' only by case, letter width"),
        ("shut door", "open door\0", "row 3: label 'open door\\x00' has a control character"),
        ("cam2", "Cam1", "row 4: video 'Cam1' differs from 'cam1' only by case"),
        ("cam2", "../cam2", "row 4: video '../cam2' is not an id"),
        ("label", "verb", "has no labels"),
        ("start", "begin", "no header row with the column start"),
    ],
)
def test_an_ambiguous_file_is_refused_by_row_and_cause(tmp_path, old, new, message):
    with pytest.raises(TapJepaError, match=re.escape(message)):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("kind", ["one_label", "annotations"])
def test_with_train_csv_alone_every_command_ends_in_something_useful(learner, tmp_path, kind):
    toy = replace(learner, annotations_name=kind, work=tmp_path / "alone")
    for split in ("validation", "test"):
        (toy.annotations / f"{split}.csv").unlink()
    fields, work = (
        ["action"] if kind == "one_label" else ["verb", "noun", "action"],
        ["--work", toy.work],
    )
    assert "72 train" in printed(*toy.extract(verb="check"))
    cli(*toy.extract("train.holdout=0.3", "clip.extra_gaps=0.9"))
    cli(*toy.train("train.epochs=8"))
    (row,) = toy.compare()
    assert {field: figures["top1"] for field, figures in row["metrics"].items()} == dict.fromkeys(
        fields, 100
    )
    assert [row["gap"] for row in toy.compare("--by=gap")] == [1, 0.9]

    assert "on 24 actions of 2 videos" in printed("submission", *work)
    results = read_zip(written := toy.work / "runs/default/holdout.zip")["results"]
    assert [list(entry) for entry in results.values()] == [fields] * 24
    assert (
        printed_json("evaluate", written, "--annotations", toy.annotations)["overall"]["action"]
        == 100
    )
    cli("add-run", "again", *work, "--validation", written, "--scores=logits")
    assert toy.top1("again") == [100]

    train, held = (tapjepa.TokenDataset(toy.work, split) for split in ("train", "validation"))
    assert (len(train), held.ids) == (48, list(results))
    cli("report", *work)
    cli("export", *work, "--out", tmp_path / "model")
    toy.verify()
    first = (toy.annotations / "train.csv").read_text().splitlines()[1]
    text = printed(
        "predict", toy.video("train0"), "--at=1.875", "--model", tmp_path / "model", "--device=cpu"
    )
    assert f"  action {' '.join(first.split(',')[2:])} " in text


def test_ones_own_validation_is_all_held_out_and_test_labels_are_no_input(learnt, learner):
    assert "on 60 actions of 5 videos" in printed("submission", "--work", learner.work)
    test = learner.annotations / "test.csv"
    test.write_text(re.sub(r",[a-z]+,[a-z]+\n", "\n", test.read_text()))
    shutil.rmtree(learner.work)
    cli(*learner.extract())
    cli(*learner.train())
    assert learner.submit() == learnt.submit()
    with pytest.raises(TapJepaError, match="no labels"):
        learner.compare("--split=test")


@pytest.mark.parametrize(
    ("name", "counts", "classes"),
    [("ek55", [23_493, 4_979, 10_976], 2_513), ("egtea", [8_299, 2_022], 106)],
)
def test_rulstms_lists_convert(shared, tmp_path, name, counts, classes):
    cli("convert-rulstm", shared / "data/rulstm" / name, "--out", tmp_path)
    annotations = read_annotations(tmp_path)
    assert list(map(len, annotations.splits.values())) == counts
    pairs = [annotations.splits[split].labels["action"] for split in ("train", "validation")]
    assert len(np.unique(np.concatenate(pairs))) == classes

    actions = annotations.splits["validation"]
    (path,) = (shared / "data/rulstm" / name).glob("validation[.1]*")
    frames = {row.split(",")[0]: int(row.split(",")[2]) for row in path.read_text().splitlines()}
    np.testing.assert_allclose(
        actions.start_ns * 30 / 1e9, [frames[i] for i in actions.ids], atol=1e-4
    )
    if name == "ek55":
        # EK-100 narrated the same videos again, so its lengths bound these times.
        lengths = read_annotations(shared / "data/annotations", ["validation"]).videos
        latest = [
            actions.start_ns[rows].max() / 1e9 / lengths[v].seconds
            for v, rows in actions.rows_by_video().items()
        ]
        assert 0.9 < np.median(latest) < max(latest) <= 1


def test_whole_numbers_are_numbered_by_value(tmp_path):
    rows = "".join(f"cam,{label},{label}\n" for label in range(12))
    names = read(tmp_path, f"video,start,label\n{rows}cam,20,other\n").space.names["action"]
    assert names == [*map(str, range(12)), "other"]


def test_an_end_column_is_the_stop(tmp_path):
    actions = read(tmp_path, CLEAN.replace("stop", "end")).splits["train"]
    assert actions.stop_ns.tolist() == [14 * 10**9, -1, 1301 * 10**9]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.csv", "video,start,label\na,1,1\na,2,1.0\n", "'1.0' differs from '1'"),
        ("train.csv", "video,start,label\na,1,7\na,2,007\n", "'007' differs from '7'"),
        ("train.csv", "video,start,label\na,1,x\na,2,#N/A\n", "a spreadsheet's error"),
        ("train.csv", "video,start,label,split\na,1,x,train\nb,2,y,Test\n", "several splits"),
        ("val.csv", CLEAN, "Name it validation.csv"),
        ("test.csv", CLEAN, r"row 3: the action at 3 s in cam1 is also in train\.csv"),
    ],
)
def test_likely_slips_are_refused(tmp_path, name, text, message):
    read(tmp_path, CLEAN)
    with pytest.raises(TapJepaError, match=message):
        read(tmp_path, text, name)


def test_rulstms_ek100_folder_is_refused_with_a_pointer_to_the_official_files(tmp_path):
    (tmp_path / "actions.csv").write_text("id,verb,noun,action\n0,0,3,take cupboard\n")
    for name in ("training", "validation"):
        (tmp_path / f"{name}.csv").write_text("P01_01_0,P01_01,4,101,0,3,0\n")
    with pytest.raises(TapJepaError, match="epic-kitchens-100-annotations"):
        cli("convert-rulstm", tmp_path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
