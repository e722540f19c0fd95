"""Cross-validation on one store, and holding out participants."""

import shutil

import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.commands.compare.runs import compare
from tapjepa.core.store.runs import TEST, open_folds
from tapjepa.core.store.work import Work
from tapjepa.fuse import fusion
from tapjepa.pilot.trial import sample_of
from tests import colours, jobs
from tests.conftest import copy_of
from tests.test_edits import edit, run_status, scored_actions
from tests.test_processes import stop_in_the_second_epoch
from tests.test_training import assert_same_up_to_rounding
from tests.toys import Toy, cli, flip_a_bit, printed, sets

PEOPLE = {
    "train0": "Ann",
    "train1": "Bo",
    "train2": "Cy",
    "validation0": "Ann",
    "validation1": "07",
}
FOLDS = ["train.folds=2", "train.epochs=4"]


@pytest.fixture(scope="module")
def crossed(tmp_path_factory, checkpoint):
    """Four people, with the cross-validation `cv`. Its folds are 07 and Bo, then Ann and Cy."""
    folder = tmp_path_factory.mktemp("people")
    data = colours.make_colours(folder / "data", splits={"train": 3, "validation": 2, "test": 1})
    for split in ("train", "validation"):
        header, rows = colours.read_rows(path := data / f"annotations/{split}.csv")
        colours.write_rows(path, [*header, "participant"], [[*row, PEOPLE[row[0]]] for row in rows])
    toy = Toy(data, folder / "work", checkpoint, tuple(colours.SETTINGS))
    cli(*toy.extract())
    cli(*toy.train(*FOLDS), "--run=cv")
    return toy


@pytest.fixture
def people(crossed, tmp_path, no_workers):
    return copy_of(crossed, tmp_path)


def folds_of(toy, name="cv"):
    return open_folds(work := Work.open(toy.work), work.run_folder(name))


def test_every_action_is_scored_once_by_probes_that_never_saw_its_participant(crossed):
    folds = folds_of(crossed)
    kept_out = [set(fold.table(TEST).participant_ids) for fold in folds]
    assert kept_out == [{"07", "Bo"}, {"Ann", "Cy"}]
    assert [set(fold.trained.participant_ids) for fold in folds] == kept_out[::-1]
    (row, baseline) = crossed.compare("--baseline")
    assert (row["run"], scored_actions(crossed)) == ("cv", 60)
    assert row["metrics"]["action"]["top1"] > 90
    assert baseline["metrics"]["action"]["top1"] == pytest.approx(100 / 12)
    assert scored_actions(crossed, "--split=validation") == 24
    by_person = {r["participant"]: r["actions"] for r in crossed.compare("--by=participant")}
    assert by_person == {"07": 12, "Ann": 24, "Bo": 12, "Cy": 12}
    assert [row["replica"] for row in crossed.compare("--by=replica")] == [0, 1]
    assert run_status(crossed, "cv")["state"] == "finished"


@pytest.mark.parametrize("history", [False, True])
def test_changing_one_folds_labels_changes_none_of_its_predictions(people, history):
    """The new labels bring a class that sorts first, so every number in the files moves."""
    settings = [
        *FOLDS,
        f"history.enabled={str(history).lower()}",
        "history.stride=1",
        "fusion.history=auto",
    ]

    def predictions(name):
        cli(*people.extract(*settings))
        cli(*people.train(), "--recipe=fast", *sets(*settings, "probe.replicas=2"), "--run", name)
        (entry,) = compare(people.work, [name], (), "run", "holdout", False).entries
        return [
            {
                action: [
                    entry.space.name("action", label)
                    for ranking in (entry.results.plain, entry.results.final)
                    for label in ranking["action"][row].tolist()
                ]
                for row, action in enumerate(entry.results.actions.ids)
                if (PEOPLE[action.split("@")[0]] in ("07", "Bo")) == is_first
            }
            for is_first in (True, False)
        ]

    before = predictions("before")
    for split in ("train", "validation"):
        edit(
            people,
            split,
            lambda rows: [[*r[:2], "add", *r[3:]] if r[4] in ("07", "Bo") else r for r in rows],
        )
    after = predictions("after")
    assert after[0] == before[0]
    assert after[1] != before[1]
    assert people.scores("after/fold0") == people.scores("before/fold0")


def test_folds_use_the_untuned_fusion(crossed, monkeypatch):
    given, fit = [], fusion.fit_fusion
    monkeypatch.setattr(fusion, "fit_fusion", lambda *a: given.append(a[2]) or fit(*a))
    crossed.compare()
    untuned = (False, dict.fromkeys(("verb", "noun", "action"), 1), 0.5)
    assert [(s.fit_weights, s.prior_power, s.action_mix) for s in given] == [untuned] * 2


def test_pooled_figures_name_the_right_classes_where_folds_number_them_differently(people):
    edit(
        people,
        "train",
        lambda rows: [[*r[:2], "add", *r[3:]] if r[4] + r[2] == "Bocut" else r for r in rows],
    )
    cli(*people.extract())
    cli(*people.train(*FOLDS, "train.epochs=8"), "--run=new")
    rows = [row for row in people.compare("new", "--by=class") if row["field"] == "verb"]
    recalls = {row["class"]: row["metrics"]["verb"]["top1"] for row in rows}
    assert (recalls["add"], recalls["open"], recalls["wash"]) == (0, 100, 100)
    assert "add" in printed("compare", "new", "--work", people.work, "--confusion")


def test_a_video_or_a_copy_of_it_is_never_on_both_sides(people):
    shutil.copy(people.video("train1"), people.video("copy"))
    extra = [["copy", 2, "cut", "box", "Cy"], ["train0", 2.5, "cut", "box", "Bo"]]
    edit(people, "train", lambda rows: rows + extra)
    cli(*people.extract())
    cli(*people.train("train.folds=2", "train.epochs=1"), "--run=new")
    trained = [set(fold.trained.video_ids) for fold in folds_of(people, "new")]
    assert trained == [{"train2", "validation0"}, {"validation1"}]
    assert scored_actions(people, "new") == 62


def test_held_out_participants_are_an_ordinary_runs_hold_out(people):
    cli(*people.train("train.holdout_participants=Ann, 07"))
    (run,) = folds_of(people, "default")
    assert set(run.trained.participant_ids) == {"Bo", "Cy"}
    assert scored_actions(people) == 36
    assert people.compare()[1]["difference"]["metrics"]["action"]["top1"] < 10
    assert people.top1("default", "--split=test") == [100]
    assert people.submit()["sls_td"] == 3
    assert tapjepa.predict(people.video("test0"), 2, work=people.work, device="cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.folds=5"], "only 4 participants"),
        (["train.folds=1"], "at least 2"),
        (["train.holdout_participants=Dee"], "No action is by Dee. The participants are 07, Ann"),
        (["train.holdout_participants=Ann,Bo,Cy,07"], "nothing to train on"),
        (["train.folds=2", "train.holdout_participants=Bo"], "not both"),
        (["train.folds=2", "history.enabled=true"], "Give `tapjepa extract` the same"),
    ],
)
def test_a_bad_division_is_refused_before_the_name_is_taken(people, settings, message):
    with pytest.raises(TapJepaError, match=message):
        cli(*people.train(*settings))
    assert not (people.work / "runs/default").exists()


def test_folds_resume_and_are_dealt_out(crossed, people):
    shutil.rmtree(people.work / "runs/cv")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*people.train(*FOLDS), "--run=cv")
    assert run_status(people, "cv")["state"] == "unfinished"
    first, second = jobs.start([*people.train(), "--run=cv"], processes=2)
    assert (first.wait(), second.wait()) == (0, 0)
    assert "Fold 0" in first.stderr
    assert "Fold 1 keeps out Ann, Cy" in second.stderr
    assert "5/20" in first.stderr
    assert people.scores("cv") == crossed.scores("cv")

    jobs.run([*people.train(*FOLDS), "--run=three"], processes=3)
    assert_same_up_to_rounding(people.work / "runs/three/fold1", crossed.work / "runs/cv/fold1")


def test_naming_a_recipe_keeps_what_is_held_out(people):
    cli(*people.extract("train.holdout_participants=Bo"))
    cli(*people.extract(), "--recipe=full")
    cli(*people.train("train.epochs=2"), "--recipe=fast")
    (run,) = folds_of(people, "default")
    assert set(run.trained.participant_ids) == {"07", "Ann", "Cy"}
    sample = sample_of(Work.open(people.work).request, 1000)
    assert set(sample.participant_ids) == {"Ann", "Cy"}
    with pytest.raises(TapJepaError, match="holds out other actions"):
        people.submit("--split=validation")

    cli(*people.train(*FOLDS), "--recipe=fast", "--run=again")
    cli(*people.train("train.epochs=4"), "--recipe=fast", "--run=again")
    assert len(folds_of(people, "again")) == 2


def test_a_run_cannot_come_to_fuse_an_epoch_that_it_never_scored(people):
    cli(*people.train("train.epochs=4", "fusion.balance=off"), "--recipe=fast")
    with pytest.raises(TapJepaError, match="nor the test scores of epoch 3"):
        cli(*people.train("fusion.last_fraction=0.5"))
    cli(*people.train("train.epochs=4"), "--recipe=fast")
    fusion = folds_of(people, "default")[0].recipe.fusion
    assert (fusion.balance, fusion.last_fraction) == ("off", 0.05)


def test_a_deleted_fold_is_trained_again(crossed, people):
    shutil.rmtree(people.work / "runs/cv/fold0")
    cli(*people.train(), "--run=cv")
    assert people.scores("cv") == crossed.scores("cv")


def test_two_names_for_one_person_that_are_merged_are_newer_data(people, capsys):
    edit(people, "train", lambda rows: [[*r[:-1], r[-1].replace("Bo", "Cy")] for r in rows])
    cli(*people.extract())
    assert "12 participants changed" in capsys.readouterr().err
    assert run_status(people, "cv")["newer_data"]


def test_a_cross_validation_is_compared_with_a_run_of_another_folder(crossed, people):
    cli(*people.train("train.epochs=2"))
    rows = people.compare("default", crossed.work / "runs/cv")
    assert [row["run"] for row in rows] == ["default", "cv"]


def test_other_commands_know_a_cross_validation(crossed, people, tmp_path, no_workers):
    with pytest.raises(TapJepaError, match=r"is a cross-validation.*cv/fold0"):
        people.submit("--run=cv")
    with pytest.raises(TapJepaError, match="gives no challenge file"):
        people.submit("--run", people.work / "runs/cv/fold0")
    with pytest.raises(TapJepaError, match="no other gap"):
        people.compare("--by=gap")
    cli(
        "export",
        "--work",
        people.work,
        "--run",
        people.work / "runs/cv/fold0",
        "--out",
        tmp_path / "m",
    )
    cli("report", "--work", people.work, "--run=cv")
    assert "Ann" in (people.work / "runs/cv/report.html").read_text()

    flip_a_bit(people.work / "runs/cv/fold1/run.json")
    people.verify()
    edit(people, "train", lambda rows: rows[1:])
    cli(*people.extract(), "--prune", "--yes")
    assert people.chunks() == crossed.chunks()
    assert run_status(people, "cv")["newer_data"]
    assert people.compare() == crossed.compare()
