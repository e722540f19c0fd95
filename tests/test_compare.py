"""Seeing runs: `compare`, `status`, `check`, and the report of a run that is still training."""

import csv
import re
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import recall_score, top_k_accuracy_score

import tapjepa
from tapjepa import TapJepaError
from tapjepa.commands.formats import csv_line
from tapjepa.core.scoring.metrics import accuracy_figure
from tests import colours
from tests.conftest import copy_of
from tests.test_processes import stop_in_the_second_epoch
from tests.toys import cli, printed, printed_json


@pytest.fixture(scope="module")
def several(learnt, tmp_path_factory):
    toy = copy_of(learnt, tmp_path_factory.mktemp("several"))
    cli(*toy.extract("clip.extra_gaps=0.8,2"))
    cli(*toy.train())
    cli(*toy.train("train.learning_rate=1e-4,2e-2", "train.epochs=2"), "--run=sweep")
    cli(*toy.train("train.holdout=0.4", "train.epochs=1"), "--run=less")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*toy.train("train.batch_clips=24"), "--run=half")
    return toy


def test_every_finished_run_has_a_row_with_the_settings_that_differ(several):
    rows = several.compare()
    assert [row["run"] for row in rows] == ["default", "less", "sweep"]
    assert rows[1]["settings"] == {
        "train.epochs": 1,
        "train.holdout": 0.4,
        "train.learning_rate": [0.02],
    }
    assert "on 24 held-out actions of 2 videos" in printed("compare", "--work", several.work)
    for field, figures in rows[2]["difference"]["metrics"].items():
        own, first = rows[2]["metrics"][field], rows[0]["metrics"][field]
        assert figures == pytest.approx({metric: own[metric] - first[metric] for metric in own})
    with pytest.raises(TapJepaError, match="has not finished"):
        several.compare("half")


def test_accuracy_ranks_plainly_and_class_means_rank_balanced(learner, tmp_path):
    """Another model's scores, on classes that training saw very unevenly."""
    header, rows = colours.read_rows(learner.data / "one_label/train.csv")
    colours.write_rows(
        learner.data / "one_label/train.csv", header, rows + [r for r in rows if "cut" in r[2]] * 9
    )
    toy = type(learner)(
        learner.data, tmp_path / "uneven", learner.checkpoint, learner.settings, "one_label"
    )
    cli(*toy.extract())
    data = tapjepa.TokenDataset(toy.work, "validation")
    labels, counts = data.labels["action"], np.array([60] * 4 + [6] * 8)
    logits = np.random.default_rng(0).normal(size=(60, 12)) + np.eye(12)[labels] + np.log(counts)
    np.savez(tmp_path / "a.npz", ids=data.ids, action=logits)
    cli("add-run", "a", "--work", toy.work, "--validation", tmp_path / "a.npz", "--scores=logits")

    in_five = (np.argsort(np.log(counts + 1) - logits)[:, :5] == labels[:, None]).any(axis=1)
    recall = recall_score(labels, np.where(in_five, labels, -1), labels=range(12), average=None)
    expected = {f"top{k}": 100 * top_k_accuracy_score(labels, logits, k=k) for k in (1, 5)}
    fixed = "--set=fusion.prior_power.action=1"
    assert toy.compare(fixed)[0]["metrics"] == {
        "action": pytest.approx(expected | {"mt5r": 100 * recall.mean()})
    }
    assert 100 * recall.mean() > expected["top5"] + 10
    by_class = {
        row["class"]: row["metrics"]["action"]["mt5r"] for row in toy.compare("--by=class", fixed)
    }
    assert by_class == pytest.approx(
        dict(zip(data.class_names["action"], 100 * recall, strict=True))
    )


def test_other_gaps_are_scored_by_the_run_as_it_was_trained(several):
    """At 2 s the clip shows the scene before."""
    rows = several.compare("default", "--by=gap")
    assert [row["gap"] for row in rows] == [1, 0.8, 2]
    first, near, far = (row["metrics"]["action"]["top1"] for row in rows)
    assert first == 100 > 30 > far
    assert near > far


def test_a_sweep_is_broken_down_by_replica(several):
    slow, fast = several.compare("sweep", "--by=replica")
    assert [row["settings"] for row in (slow, fast)] == [
        {"train.learning_rate": r} for r in (1e-4, 2e-2)
    ]
    assert slow["metrics"]["action"]["top1"] + 20 < fast["metrics"]["action"]["top1"]


def test_csv_has_the_figures_of_the_json_and_no_format_needs_torch(several):
    rows = list(csv.DictReader(printed("compare", "--work", several.work, "--csv").splitlines()))
    for ours, theirs in zip(rows, several.compare(), strict=True):
        assert float(ours["noun_top1"]) == pytest.approx(
            theirs["metrics"]["noun"]["top1"], abs=1e-3
        )
        assert float(ours["verb_mt5r_low"]) == pytest.approx(
            theirs["intervals"]["verb"]["mt5r"][0], abs=1e-3
        )
    program = (
        "import sys; sys.modules['torch'] = None; from tapjepa.commands.cli import main; main()"
    )
    for line in (["compare", "--latex"], ["status"]):
        subprocess.run([sys.executable, "-c", program, *line, "--work", several.work], check=True)


def test_names_stay_text_in_csv_and_latex(learner):
    for split in colours.SPLITS:
        path = learner.annotations / f"{split}.csv"
        path.write_text(path.read_text().replace("cut", "=cmd|5%_&\\input{x}"))
    cli(*learner.extract())
    line = ["compare", "--work", learner.work, "--by=class"]
    names = {row["class"] for row in csv.DictReader(printed(*line, "--csv").splitlines())}
    assert "'=cmd|5%_&\\input{x}" in names
    assert not any(name.startswith("=") for name in names)
    latex = printed(*line, "--latex")
    assert r"=cmd\textbar{}5\%\_\&\textbackslash{}input\{x\}" in latex
    assert len({len(re.findall(r"(?<!\\)&", row)) for row in latex.splitlines() if "&" in row}) == 1
    predictions = printed(
        "predict", learner.video("test0"), "--at=2", "--work", learner.work, "--csv", "--device=cpu"
    )
    assert "'=cmd|5%_&\\input{x}" in {
        row["name"] for row in csv.DictReader(predictions.splitlines())
    }


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_every_start_of_a_formula_is_guarded_and_numbers_are_not(name):
    assert next(csv.reader([csv_line([name, -1.5, "a=b"])])) == [f"'{name}", "-1.5", "a=b"]


def test_status_and_the_report_show_a_run_that_is_still_training(several, tmp_path):
    status = printed_json("status", "--work", several.work)
    half = next(run for run in status["runs"] if run["run"] == "half")
    assert (half["state"], [replica["epochs"] for replica in half["replicas"]]) == (
        "unfinished",
        [1, 1],
    )
    assert status["store"]["clips"] == len(several.chunks())
    assert re.search(r"half +unfinished +0 of 2 +1 of 6", printed("status", "--work", several.work))
    cli("report", "--work", several.work, "--run=half", "--out", page := tmp_path / "half.html")
    for text in ("The run is unfinished", "Top-1", "train.batch_clips</dt><dd>24"):
        assert text in page.read_text()


def test_check_plans_time_and_space_with_no_gpu_weights_or_torch(shared):
    """The expected figures are the design's arithmetic, for four draws and no plain view."""
    program = (
        "import sys; sys.modules['torch'] = None; from tapjepa.commands.cli import main; main()"
    )
    line = [
        "check",
        "--annotations",
        shared / "data/annotations",
        "--set=cache.plain=false",
        "--set=cache.draws=4",
    ]
    line += ["--disk-gb=1000", "--gpu-gb=24", "--tflops=200"]
    out = subprocess.check_output([sys.executable, "-c", program, *line], text=True)

    def numbers(pattern):
        return list(map(float, re.search(pattern.replace("#", r"([\d.]+)"), out).groups()))

    assert "Actions: 89,977" in out
    assert numbers("Needed: #TB.*free: #TB") == pytest.approx([5.4, 1], rel=0.01)
    flops = numbers("extraction # EFLOP, training # EFLOP")
    assert flops == pytest.approx([21.3, 152], rel=0.03)
    assert numbers(r"(?s)the backbone # hours.*the probes # hours") == pytest.approx(
        [f * 1e18 / 200e12 / 3600 for f in flops], rel=0.01
    )
    assert numbers("each run: #GB, and #GB more") == pytest.approx([40, 13], rel=0.03)
    assert "trained in 2 turn" in out
    assert numbers(r"would fit: --set cache.bits=1 \(#GB") < [1000]


@pytest.mark.parametrize("videos", [2, 3, 5, 10])
def test_equal_models_are_told_apart_at_most_one_time_in_twenty(videos):
    rng, names = np.random.default_rng(videos), [str(n // 50) for n in range(50 * videos)]
    false_alarms = 0
    for _ in range(300):
        skill = rng.uniform(0.3, 0.7, (2, videos)).repeat(50, axis=1)
        first, second = (rng.random(skill.shape) < skill).astype(int)
        figure = accuracy_figure(first - second, names)
        false_alarms += not figure.low <= 0 <= figure.high
    assert 3 <= false_alarms <= 24


def test_videos_that_agree_by_luck_give_the_interval_of_independent_rows():
    figure = accuracy_figure(np.arange(400) % 2 == 0, [str(n // 200) for n in range(400)])
    assert figure == pytest.approx((50, 50 - 4.9, 50 + 4.9))


def test_a_run_that_holds_nothing_out_is_left_out_of_the_table(learner, capsys):
    cli(*learner.train("train.holdout=0", "train.epochs=1"), "--run=final")
    assert [row["run"] for row in learner.compare()] == ["default"]
    assert "Run final holds no video out" in capsys.readouterr().err
