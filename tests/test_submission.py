import csv
import gzip
import json
import math
import re
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer import BadParameter

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.fuse.challenge.writer import Supervision, untied, write_challenge
from tests.conftest import copy_of
from tests.toys import cli, printed, read_zip, sets

SCORES = arrays(
    np.float32, (3, 12), elements=st.floats(-1e4, 1e4, width=32) | st.sampled_from([0, 1, -1])
)


def assert_valid(document, ids):
    assert (document["version"], document["challenge"]) == ("0.2", "action_anticipation")
    assert sorted(document["results"]) == sorted(ids)
    for entry in document["results"].values():
        assert list(entry["verb"]) == [str(verb) for verb in range(97)]
        assert list(entry["noun"]) == [str(noun) for noun in range(300)]
        pairs = {tuple(map(int, key.split(","))) for key in entry["action"]}
        assert len(pairs) == 100
        assert all(verb < 97 and noun < 300 for verb, noun in pairs)
        for scores in entry.values():
            assert np.isfinite(list(scores.values())).all()
            assert len(set(scores.values())) == len(scores)


def evaluated(capsys, *arguments):
    capsys.readouterr()
    cli("evaluate", *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def test_the_zip_is_valid_and_its_levels_follow_the_run(trained):
    for run, data_level in (("default", 4), ("alone", 3)):
        document = trained.submit("--run", run)
        assert_valid(document, [f"P04_101_{index}" for index in range(4)])
        assert [document[f"sls_{key}"] for key in ("pt", "tl", "td")] == [3, 3, data_level]


@pytest.mark.parametrize("holdout", [0, 0.5])
def test_one_replica_and_one_epoch_give_a_valid_zip(toy, holdout):
    cli(*toy.train("probe.replicas=1", "train.epochs=1", f"train.holdout={holdout}"))
    assert_valid(toy.submit(), [f"P04_101_{index}" for index in range(4)])
    cli("report", "--work", toy.work)


def test_balance_off_writes_the_mean_sigmoid_of_the_fused_epochs(trained):
    paths = trained.work.glob("runs/default/replica*/epoch[23].test.npy")
    logits = np.stack([np.load(path)[3, :97] for path in paths]).astype(float)
    written = trained.submit(*sets("fusion.balance=off"))["results"]["P04_101_3"]["verb"]
    np.testing.assert_allclose(
        list(written.values()), (1 / (1 + np.exp(-logits))).mean(0), rtol=1e-5
    )


@given(SCORES)
def test_breaking_ties_keeps_the_order_and_the_values(scores):
    order = np.argsort(-scores, axis=1, kind="stable")
    assert (np.diff(np.take_along_axis(untied(scores), order, 1)) < 0).all()
    np.testing.assert_allclose(untied(scores), scores, rtol=2e-6, atol=1e-40)
    assert np.array_equal(top_columns(scores), order[:, :5])


@given(st.integers(0, 999), st.integers(1, 400))
def test_the_written_file_ranks_exactly_as_the_scores_do(tmp_path_factory, seed, rows):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "ranks.zip"
    classes = Classes.count(
        LabelSpace({"verb": [""] * 97, "noun": [""] * 300}),
        {"verb": rng.integers(97, size=rows), "noun": rng.integers(300, size=rows)},
    )
    scores = (1 + rng.integers(300, size=(2, sum(classes.sizes))) * 2.0**-23).astype(np.float32)
    write_challenge(path, ["a", 'b"%s'], scores, classes, Supervision.of(False))
    assert_valid(document := read_zip(path), ["a", 'b"%s'])
    for field, values in classes.by_field(scores[0]).items():
        written, labels = document["results"]["a"][field], classes.labels[field]
        best = labels[np.argsort(-values, kind="stable")][:100]
        keys = [f"{n // 100_000},{n % 100_000}" if field == "action" else str(n) for n in best]
        assert sorted(written, key=written.get, reverse=True)[: len(keys)] == keys


def test_validation_needs_a_run_on_train_alone_and_evaluates_as_printed(trained, tmp_path, capsys):
    with pytest.raises(TapJepaError, match="trained on train alone"):
        trained.submit("--split", "validation")
    arguments = ["--run", "alone", "--split", "validation", "--out", tmp_path / "v.zip"]
    cli("submission", "--work", trained.work, *arguments)
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("balanced")]
    figures = evaluated(capsys, tmp_path / "v.zip", "--annotations", trained.annotations)
    assert all(f" {value:.2f} [" in row for value in figures["overall"].values())


def test_saved_settings_apply_to_another_run_and_runs_fuse(trained, tmp_path):
    chosen = sets("fusion.prior_power.verb=0.5", "fusion.epoch_weights.noun=1,3")
    cli(
        "submission", "--work", trained.work, "--run", "alone", "--out", tmp_path / "a.zip", *chosen
    )
    applied = trained.submit("--fusion", tmp_path / "a.fusion.toml")
    assert applied == trained.submit(*chosen) != trained.submit()

    other = shutil.copytree(trained.work, tmp_path / "other") / "runs/alone"
    choices = (["--run", "default"], ["--run", other], ["--run", "default", "--run", other])
    documents = [trained.submit(*runs, *sets("fusion.balance=off")) for runs in choices]
    first, second, both = (d["results"]["P04_101_3"]["noun"]["2"] for d in documents)
    assert both == pytest.approx((first + second) / 2)


def test_submission_does_not_import_torch(trained, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from tapjepa.commands.cli import main; main()"
    )
    arguments = ["submission", "--work", trained.work, "--out", tmp_path / "a.zip"]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == 0


def top_5_file(table, path):
    results = {}
    with gzip.open(table, "rt") as file:
        for row in csv.DictReader(file):
            verb, noun, action = (
                {key.replace(":", ","): 5 - rank for rank, key in enumerate(row[column].split())}
                for column in ("verbs", "nouns", "actions")
            )
            verb, noun = (
                {str(i): 0 for i in range(n)} | top for n, top in ((97, verb), (300, noun))
            )
            results[row["narration_id"]] = {"verb": verb, "noun": noun, "action": action}
    path.write_text(json.dumps({"results": results}))
    return path


def test_the_metric_matches_the_official_evaluator(shared, tmp_path, capsys):
    folder = shared / "reference/metric"
    files = [top_5_file(folder / f"case_{c}.top5.csv.gz", tmp_path / f"{c}.json") for c in "ab"]
    a, b = (json.loads((folder / f"case_{c}.expected.json").read_text()) for c in "ab")
    ours = evaluated(
        capsys, files[0], "--against", files[1], "--annotations", shared / "data/annotations"
    )
    for subset in a:
        assert ours[subset] == pytest.approx(a[subset], abs=1e-5)
        change = {field: a[subset][field] - b[subset][field] for field in a[subset]}
        assert ours["difference"][subset] == pytest.approx(change, abs=1e-5)
    low, high = ours["difference"]["intervals"]["overall"]["action"]
    assert low < a["overall"]["action"] - b["overall"]["action"] < high < 0


def test_without_action_scores_pairs_rank_by_the_product_of_softmaxes(trained, tmp_path, capsys):
    document = trained.submit("--run", "alone", "--split", "validation")
    for entry in document["results"].values():
        verb, noun = (np.exp(list(entry[field].values())) for field in ("verb", "noun"))
        product = np.outer(verb / verb.sum(), noun / noun.sum())
        best = np.argsort(-product, axis=None)[:100]
        entry["action"] = {f"{n // 300},{n % 300}": product.flat[n] for n in best}
    (tmp_path / "with.json").write_text(json.dumps(document))
    for entry in document["results"].values():
        del entry["action"]
    (tmp_path / "without.json").write_text(json.dumps(document))
    given_pairs, derived = (
        evaluated(capsys, tmp_path / name, "--annotations", trained.annotations)
        for name in ("with.json", "without.json")
    )
    assert given_pairs == derived


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda results: results["P03_01_1"]["verb"].update({"3": float("nan")}), "NaN"),
        (lambda results: results["P03_01_1"]["verb"].update({"3": "0.5"}), "not numbers"),
        (lambda results: results["P03_01_1"]["noun"].pop("7"), "P03_01_1 needs noun scores"),
        (lambda results: results["P03_01_1"]["action"].update({"1:2": 0}), "action key '1:2'"),
        (lambda results: results.pop("P03_01_1"), "lacks 1 of 12 actions: P03_01_1"),
        (lambda results: results.update(extra={}), "unknown actions: extra"),
    ],
)
def test_a_faulty_file_is_refused(trained, tmp_path, spoil, message):
    document = trained.submit("--run", "alone", "--split", "validation")
    spoil(document["results"])
    (tmp_path / "bad.json").write_text(json.dumps(document))
    with pytest.raises(TapJepaError, match=message):
        cli("evaluate", tmp_path / "bad.json", "--annotations", trained.annotations)


def test_minus_infinity_ranks_last(trained, tmp_path, capsys):
    document, figures = trained.submit("--run", "alone", "--split", "validation"), []
    for least in (-1e9, -math.inf):
        for entry in document["results"].values():
            for scores in entry.values():
                scores[
                    max(scores, key=scores.get) if least == -1e9 else min(scores, key=scores.get)
                ] = least
        (tmp_path / "a.json").write_text(json.dumps(document))
        figures.append(evaluated(capsys, tmp_path / "a.json", "--annotations", trained.annotations))
    assert "-Infinity" in (tmp_path / "a.json").read_text()
    assert figures[0] == figures[1]


def test_a_small_dataset_gets_only_real_pairs(learnt):
    for entry in learnt.submit()["results"].values():
        assert sorted(entry["action"]) == [
            f"{verb},{noun}" for verb in range(3) for noun in range(4)
        ]


def test_ten_thousand_classes_are_written_in_little_memory(tmp_path):
    scores = np.random.default_rng(0).random((2, 100, 10_000), np.float32)
    tracemalloc.start()
    tapjepa.write_challenge(tmp_path / "a.zip", list(map(str, range(100))), *scores)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    results = read_zip(tmp_path / "a.zip")["results"]
    assert list(results["99"]["noun"].values()) == pytest.approx(scores[1, 99], abs=1e-6)
    assert peak < 90e6


def test_the_settings_file_never_replaces_the_one_that_was_given(trained, tmp_path):
    (mine := tmp_path / "mine.fusion.toml").write_text(
        text := "[fusion]\naction_mix = 0.25 # Mine.\n"
    )
    with pytest.raises(TapJepaError, match="would replace"):
        cli("submission", "--work", trained.work, "--fusion", mine, "--out", tmp_path / "mine.zip")
    assert mine.read_text() == text


def test_a_run_given_as_a_path_is_that_folder_or_an_error(trained, tmp_path):
    toy = copy_of(trained, tmp_path)
    with pytest.raises(TapJepaError, match="no run in"):
        toy.submit("--run", toy.work / "typo/default")
    old = shutil.copytree(toy.work / "runs/alone", toy.work / "runs_old/default")
    assert toy.submit("--run", old) == toy.submit("--run", "alone") != toy.submit()


@pytest.mark.parametrize(
    "line",
    [
        "report --run default --run alone",
        "train-probes --run default --run alone",
        "submission --fusion a.toml --fusion b.toml",
        "evaluate a.zip --against b.zip --against c.zip --annotations .",
    ],
)
def test_a_repeated_flag_is_never_dropped(trained, line):
    work = [] if line.startswith("evaluate") else ["--work", trained.work]
    with pytest.raises(TapJepaError, match="takes one"):
        cli(*line.split(), *work)


@pytest.mark.parametrize(
    "flag", ["--shard=5/99999999999", "--decode-timeout=inf", "--decode-timeout=nan"]
)
def test_absurd_flags_are_refused(extracted, flag):
    with pytest.raises((TapJepaError, BadParameter)):
        cli(*extracted.extract(), flag)


def test_the_supervision_levels_can_be_set_and_are_saved(trained, tmp_path):
    chosen = sets("fusion.supervision=2,1,5")
    cli("submission", "--work", trained.work, "--out", tmp_path / "a.zip", *chosen)
    again = trained.submit("--fusion", tmp_path / "a.fusion.toml")
    for document in (read_zip(tmp_path / "a.zip"), again):
        assert [document[f"sls_{key}"] for key in ("pt", "tl", "td")] == [2, 1, 5]


def test_a_short_gap_reaches_neither_the_challenge_nor_a_fusion_at_a_longer_gap(
    trained, tmp_path, no_workers
):
    late = replace(trained, work=tmp_path / "late")
    cli(*late.extract("clip.gap=0.1", "cache.draws=0"))
    cli(*late.train("train.epochs=1", "train.holdout=1"))
    theirs, ours = (f"--run={run}" for run in (late.work / "runs/default", "alone"))
    for runs in ([theirs], [theirs, ours]):
        with pytest.raises(TapJepaError, match="no frame from the last 1 s"):
            trained.submit(*runs)
    for split in ("test", "validation"):
        with pytest.raises(TapJepaError, match=r"gap of 0\.1 s"):
            trained.submit(ours, theirs, f"--split={split}")
    assert len(trained.submit(theirs, ours, "--split=validation")["results"]) == 12


def test_with_few_classes_top_1_and_its_baseline_lead(learnt, trained, tmp_path):
    """The toy's 3 verbs, 4 nouns and 12 actions are equally frequent, and it is learnt in full."""
    summary = printed("submission", "--work", learnt.work, "--out", tmp_path / "a.zip")
    cost = printed("export", "--work", learnt.work, "--replicas=0", "--out", tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text().partition("## Results\n\n```\n")[2]
    for text in (summary, card):
        title, _, baseline, model = text.splitlines()[:4]
        assert title.startswith("Held-out top-1")
        assert re.findall(r"([\d.]+) \[", baseline) == ["33.33", "25.00", "8.33"]
        assert re.findall(r"([\d.]+) \[", model) == ["100.00"] * 3
    assert re.search(r"Held out +frequency baseline .*\nverb top-1 +33\.33", cost)
    many = printed("submission", "--work", trained.work, "--out", tmp_path / "a.zip")
    assert many.startswith("Held-out MT5R")
