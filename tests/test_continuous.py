"""Continuous anticipation, from videos to alerts.

In the toy, four actions take turns, with a pause after each. An action has its own colours. A pause
is grey, so only the past tells what comes next; and its last two seconds have a white corner.
"""

import csv
import io
import shutil
from collections import Counter
from dataclasses import asdict, replace

import av
import numpy as np
import pytest
from PIL import Image

import tapjepa
from tapjepa import TapJepaError
from tapjepa.commands.compare.continuous import outcomes_of
from tapjepa.core.store.runs import open_runs
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.inference.export.saved_model import SavedModel
from tapjepa.probe.training.schedule import Schedule
from tests import colours
from tests.conftest import copy_of
from tests.test_edits import edit
from tests.test_prediction import frames_of
from tests.test_processes import stop_in_the_second_epoch
from tests.toys import Toy, cli, flip_a_bit, printed, printed_json
from tests.videos import steady, write_video

CONTINUOUS = ("continuous.enabled=true", "history.stride=1")
TURNS = [(0, 0), (1, 1), (2, 2), (0, 3)]
SECONDS, FPS = 48, 4


def write_turns(path, seed):
    """Returns the video's rows, which start on half seconds and end well before it does."""
    rng, rows, time = np.random.default_rng(seed), [], 3.5
    pictures = np.full((SECONDS * FPS, 32, 32, 3), 128, np.uint8)
    while time < SECONDS - 8:
        verb, noun = TURNS[(seed + len(rows)) % 4]
        first, stop = int(time * FPS), int((time + 2) * FPS)
        pictures[first - 2 * FPS : first, :12, :12] = 255
        pictures[first:stop, :16] = colours.VERB_COLOURS[verb]
        pictures[first:stop, 16:] = colours.NOUN_COLOURS[noun]
        rows.append([path.stem, time, time + 2, colours.VERBS[verb], colours.NOUNS[noun]])
        time += int(rng.integers(4, 8))
    write_video(path, steady(FPS, SECONDS), picture=pictures.__getitem__)
    return rows


@pytest.fixture(scope="module")
def plain(tmp_path_factory, checkpoint):
    """The toy with no grid. Its ids are not in the order of time."""
    folder = tmp_path_factory.mktemp("turns")
    for split, seeds in (("train", range(6)), ("validation", range(6, 9))):
        rows = [row for n in seeds for row in write_turns(folder / f"data/{split}{n}.mp4", n)]
        ids = np.random.default_rng(0).permutation(len(rows))
        colours.write_rows(
            folder / f"data/annotations/{split}.csv",
            ["id", "video", "start", "stop", "verb", "noun"],
            [[f"{split}-{n}", *row] for n, row in zip(ids, rows, strict=True)],
        )
    settings = ("probe.kind=simple", "train.loss=cross_entropy", "train.epochs=8")
    toy = Toy(folder / "data", folder / "work", checkpoint, (*colours.SETTINGS, *settings))
    cli(*toy.extract())
    return toy


@pytest.fixture(scope="module")
def turns(plain, tmp_path_factory):
    toy = copy_of(plain, tmp_path_factory.mktemp("continuous"))
    cli(*toy.extract(*CONTINUOUS, "history.enabled=true"))
    cli(*toy.train())
    cli("export", "--work", toy.work, "--out", toy.work.parent / "model")
    return toy


@pytest.fixture(scope="module")
def watcher(turns):
    return tapjepa.load_model(turns.work.parent / "model", device="cpu")


def figures_of(toy, *arguments):
    rows = toy.compare("--continuous", *arguments)
    return [{key: figure["value"] for key, figure in row["metrics"].items()} for row in rows]


def test_a_store_gains_one_scan_of_whole_videos_and_check_gives_its_cost(plain, turns, no_workers):
    with pytest.raises(TapJepaError, match="Give `tapjepa extract` --set continuous"):
        cli(*plain.train(*CONTINUOUS))
    assert "a clip every 1 s, is 423 of the" in printed(*plain.extract(*CONTINUOUS, verb="check"))
    old, new = plain.chunks(), turns.chunks()
    assert old.items() <= new.items()
    assert len(new) - len(old) == 9 * 47


def test_training_sees_every_moment_of_its_videos_equally_often(turns):
    (run,) = open_runs(turns.work, ["default"])
    schedule = Schedule(run, run.store)
    clips = [clip for epoch in range(1, 9) for batch in schedule.batches(epoch) for clip in batch]
    seen = Counter((c.video_id, c.start_ns / 1e9 - 1) for c in clips if c.view.kind == "scan")
    assert seen.keys() == {(f"train{n}", time) for n in range(6) for time in range(1, SECONDS)}
    assert max(seen.values()) - min(seen.values()) <= 1


def test_a_run_beats_the_baseline_that_sees_no_video_in_every_format(turns, tmp_path, no_workers):
    ours, blind = figures_of(turns)
    assert ours["now_top1"] > 95 > 75 > blind["now_top1"]
    # Most moments are pauses, whose clips say nothing of what comes next.
    assert ours["next_top1"] > 90 > 50 > blind["next_top1"]
    assert ours["soon_auroc"] > 0.95 > 0.85 > blind["soon_auroc"]
    assert ours["soon_calibration_error"] < 0.1
    assert ours["wait_w_mae"] < blind["wait_w_mae"]
    assert ours["false_alarms_at_2"] <= 3
    assert ours["caught_at_2"] > 85 > 40 > blind["caught_at_2"]
    line = ["compare", "--work", turns.work, "--continuous"]
    assert "141 moments of 3 whole videos" in printed(*line)
    assert rf"Now, top-1 \% & {ours['now_top1']:.1f}" in printed(*line, "--latex")
    table = list(csv.DictReader(io.StringIO(printed(*line, "--csv", "--by=participant"))))
    assert len(table) == 3 * 2 * len(ours)
    cli("report", "--work", turns.work, "--out", page := tmp_path / "report.html")
    assert f"<td>{ours['soon_auroc']:.3f}" in page.read_text()


def test_predictions_tell_the_truth_of_the_toy_and_alert_once_for_each_start(turns, watcher):
    _, rows = colours.read_rows(turns.annotations / "validation.csv")
    rows = [(float(row[2]), f"{row[4]} {row[5]}") for row in rows if row[1] == "validation7"]
    predictions = watcher.predict(turns.video("validation7"), every=1, false_alarms=0.5)
    for one in predictions[5:]:
        cutoff = one.at - 1
        now = [name for start, name in rows if start <= cutoff <= start + 2]
        assert (one.now[0].name, one.now[0].id == "none") == ((*now, "none")[0], not now)
        if later := [(start - cutoff, name) for start, name in rows if start > cutoff]:
            assert one.next[0].name == later[0][1]
            assert (one.starts_soon > 0.5) == (later[0][0] < 2)
        assert 0 < one.seconds_to_next.low <= one.seconds_to_next.median
        assert one.seconds_to_next.median <= one.seconds_to_next.high <= 5
    alerts = [one.at - 1 for one in predictions if one.alert]
    assert [sum(0 < start - t <= 2 for t in alerts) for start, _ in rows] == [1] * len(alerts)
    assert not any(p.alert for p in watcher.predict(turns.video("train0"), every=1, false_alarms=0))


@pytest.mark.parametrize("every", [0.75, 1, 3])
def test_a_file_a_pipe_and_watch_agree_and_no_later_pixel_changes_a_key(turns, watcher, every):
    video, how = turns.video("validation6"), {"every": every, "stop": 21}
    expected = watcher.predict(video, **how)
    assert watcher.predict(io.BytesIO(video.read_bytes()), **how) == expected
    assert list(watcher.watch(frames_of(video), **how)) == expected
    inverted = ((time, 255 - pixels if time > 11 else pixels) for time, pixels in frames_of(video))
    same = [a == b for a, b in zip(watcher.watch(inverted, **how), expected, strict=True)]
    assert same == [one.at <= 12 for one in expected]
    # An answer does not depend on which others are asked for, except for its alert.
    alone, twice = watcher.predict(video, [18, 18])
    (usual,) = (replace(one, alert=False) for one in expected if one.at == 18)
    assert replace(alone, alert=False) == replace(twice, alert=False) == usual


def test_the_backbone_runs_once_for_a_prediction_on_the_grid(turns, watcher, monkeypatch):
    encoded, records = [], Tokenizer.records
    monkeypatch.setattr(
        Tokenizer, "records", lambda *a, **k: encoded.extend(a[1]) or records(*a, **k)
    )
    assert len(watcher.predict(turns.video("train0"), every=1, stop=9)) == len(encoded) == 9


def test_nothing_that_scores_a_held_out_video_is_fitted_on_its_labels(turns, tmp_path, no_workers):
    def said(toy):
        outcomes, _ = outcomes_of(open_runs(toy.work, ["default"]), "holdout")
        columns = np.c_[outcomes["now"], outcomes["next"], outcomes["soon"], outcomes["alerts"]]
        return [columns[outcomes["video"] == f"validation{n}"] for n in (6, 7)]

    toy = copy_of(turns, tmp_path)
    header, rows = colours.read_rows(path := toy.annotations / "validation.csv")
    wrong = [
        [*r[:3], float(r[2]) + 0.1, "cut", "box"] if r[1] == "validation6" else r for r in rows
    ]
    colours.write_rows(path, header, wrong)
    cli(*toy.extract())
    assert list(map(np.array_equal, said(turns), said(toy), strict=True)) == [True, False]


@pytest.fixture(scope="module")
def untidy(plain, tmp_path_factory):
    """A scan every 2 s. A held-out video has a row in train, and a video was pruned in training."""
    toy = copy_of(plain, tmp_path_factory.mktemp("untidy"))
    edit(toy, "train", lambda rows: [*rows, ["stray", "validation8", 45, 46, "cut", "box"]])
    extract = toy.extract("continuous.enabled=true", "history.stride=2", "probe.replicas=1")
    cli(*extract)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*toy.train())
    edit(toy, "train", lambda rows: [row for row in rows if row[1] != "train0"])
    cli(*extract, "--prune", "--yes")
    cli(*toy.train())
    return toy


def test_rates_are_by_the_minutes_of_the_videos_that_were_not_trained_on(untidy):
    (run,) = open_runs(untidy.work, ["default"])
    assert len(Schedule(run, run.store).grid_clips) == 6 * 23
    outcomes, _ = outcomes_of([run], "holdout")
    assert set(outcomes["video"]) == {"validation6", "validation7"}
    assert outcomes["minutes"].sum() == pytest.approx(2 * 46 / 60)


def test_a_stop_time_changes_an_export_only_if_held_out_and_makes_it_stale_if_trained_on(
    untidy, tmp_path, no_workers
):
    def calibration_after_shortening(split, video):
        edit(
            toy,
            split,
            lambda rows: [[*r[:3], r[2], *r[4:]] if r[1] == video else r for r in rows],
        )
        cli(*toy.extract())
        cli("export", "--work", toy.work, "--out", tmp_path / video)
        return SavedModel.open(tmp_path / video).document.continuous_run.calibration

    toy = copy_of(untidy, tmp_path)
    before = calibration_after_shortening("validation", "no such video")
    assert calibration_after_shortening("validation", "validation8") == before
    assert calibration_after_shortening("validation", "validation7") != before
    with pytest.raises(TapJepaError, match="stale: the train stop times changed"):
        calibration_after_shortening("train", "train1")


def test_rarer_predictions_may_alert_more_readily(turns, tmp_path):
    """The scan is made to give 3 false alarms a minute at any threshold, and half at every=3."""
    model = shutil.copytree(turns.work.parent / "model", tmp_path / "model")
    saved = SavedModel.open(model).document
    saved.continuous_run.calibration.false_alarms[:] = [3.0] * 201
    saved.write(model / "model.json")
    watcher, video = tapjepa.load_model(model, device="cpu"), turns.video("validation6")
    for every in (1, 3):
        predictions = watcher.predict(video, every=every, stop=9, false_alarms=2)
        assert {one.alert for one in predictions} == {every == 3}


def test_folds_are_pooled_also_with_one_label(turns, tmp_path, no_workers):
    toy = copy_of(turns, tmp_path)
    for split in ("train", "validation"):
        header, rows = colours.read_rows(path := toy.annotations / f"{split}.csv")
        colours.write_rows(path, [*header[:4], "label"], [[*row[:4], row[5]] for row in rows])
    shutil.rmtree(toy.work / "runs")
    cli(*toy.extract("train.folds=2"))
    cli(*toy.train("probe.replicas=1", "train.epochs=5"))
    ours, blind = figures_of(toy)
    assert ours["now_top1"] > 90 > 75 > blind["now_top1"]
    assert "423 moments of 9 whole videos" in printed("compare", "--work", toy.work, "--continuous")
    cli("report", "--work", toy.work)
    assert "Continuous anticipation" in (toy.work / "runs/default/report.html").read_text()


def test_the_command_prints_and_draws_the_continuous_keys(
    turns, watcher, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("tapjepa.inference.predict.PICTURED", 2)
    video, model = turns.video("validation8"), tmp_path / "model"
    cli("export", "--work", turns.work, "--out", model, "--average", "--device=cpu")
    line = ["predict", video, "--every=1", "--model", model, "--device=cpu"]
    drawings = ["--overlay", tmp_path / "o.mp4", "--timeline", tmp_path / "t.png"]
    answers = printed_json(*line, *drawings, "--picture", tmp_path / "p.png")
    assert answers[0].keys() == asdict(watcher.predict(video, 5)[0]).keys()
    assert answers[0]["seconds_to_next"].keys() == {"low", "median", "high"}
    assert "if an action starts now" not in capsys.readouterr().err
    table = list(csv.DictReader(io.StringIO(printed(*line, "--csv", "--top=1"))))
    assert [row["alert"] == "1" for row in table if row["field"] == "now"] == [
        answer["alert"] for answer in answers
    ]

    with av.open(tmp_path / "o.mp4") as container:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]
    assert [time for time, _ in frames] == [time for time, _ in frames_of(video)]
    is_red = [pixels[0, 0, 0] > 120 for _, pixels in frames]
    assert is_red == [answers[int(time)]["alert"] for time, _ in frames]
    assert 0 < sum(is_red) < len(is_red)
    timeline = np.asarray(Image.open(tmp_path / "t.png").convert("RGB"))
    assert (timeline == (0xB3, 0x26, 0x1E)).all(axis=-1).any()

    before = video.read_bytes()
    with pytest.raises(TapJepaError, match="would replace the video"):
        cli(*line, "--overlay", video)
    assert video.read_bytes() == before
    flip_a_bit(model / "routines.safetensors")
    with pytest.raises(TapJepaError, match="missing or damaged"):
        cli(*line)


def test_any_other_model_says_what_it_cannot_do(trained, model, capsys):
    video = trained.video("P04_101")
    assert "now" not in asdict(model.predict(video, 2)[0])
    assert capsys.readouterr().err == ""
    model.predict(video, every=1)
    list(model.watch(frames_of(video)))
    assert capsys.readouterr().err.count("if an action starts now, which?") == 2
    with pytest.raises(TapJepaError, match="no alerts"):
        model.predict(video, every=1, false_alarms=2)
    with pytest.raises(TapJepaError, match="not trained on every moment"):
        trained.compare("--continuous")


def test_too_few_held_out_videos_are_refused_and_never_scored_at_chance(
    turns, tmp_path, no_workers
):
    toy, short = copy_of(turns, tmp_path), ("probe.replicas=1", "train.epochs=1")
    with pytest.raises(TapJepaError, match="held-out videos to calibrate on"):
        cli(*toy.train("train.holdout=0"), "--run=none")
    assert not (toy.work / "runs/none").exists()

    cli(*toy.train("train.holdout=0.1", *short), "--run=one")
    with pytest.raises(TapJepaError, match="two are needed"):
        toy.compare("one", "--continuous")

    strays = [[f"stray{n}", f"validation{n}", 45, 46, "cut", "box"] for n in (6, 7, 8)]
    edit(toy, "train", lambda rows: rows + strays)
    cli(*toy.extract())
    with pytest.raises(TapJepaError, match="a row in train is not held out"):
        cli(*toy.train(*short), "--run=shared")


def test_a_test_video_that_calibration_saw_is_not_scored(turns, tmp_path, no_workers):
    toy = copy_of(turns, tmp_path)
    rows = [*write_turns(toy.data / "test9.mp4", 9), ["validation6", 45, 46, "cut", "box"]]
    colours.write_rows(
        toy.annotations / "test.csv", ["video", "start", "stop", "verb", "noun"], rows
    )
    cli(*toy.extract())
    cli(*toy.train())
    outcomes, _ = outcomes_of(open_runs(toy.work, ["default"]), "test")
    assert set(outcomes["video"]) == {"test9"}


def test_letters_that_the_font_lacks_get_one_notice(turns, tmp_path, capsys, recwarn):
    model = shutil.copytree(turns.work.parent / "model", tmp_path / "model")
    saved = SavedModel.open(model).document
    names = saved.space.names | {"verb": ["切る", "打开", "洗"]}
    saved.model_copy(update={"space": replace(saved.space, names=names)}).write(
        model / "model.json"
    )
    pictures = {"picture": tmp_path / "p.png", "timeline": tmp_path / "t.png"}
    tapjepa.predict(turns.video("train0"), [5, 6], model=model, device="cpu", **pictures)
    assert capsys.readouterr().err.count("The font lacks letters") == 1
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
