"""The columns of a model of one's own, and what becomes of its scores."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tests import colours
from tests.toys import cli, read_zip, sets

IDS = 60


def add(toy, *flags, name="theirs", **arrays):
    """The file has its actions in any order, as a loader that shuffles would leave them."""
    arrays["ids"] = np.array(tapjepa.TokenDataset(toy.work, "validation").ids)
    order = np.random.default_rng(0).permutation(IDS)
    shuffled = {key: some if key == "pairs" else some[order] for key, some in arrays.items()}
    np.savez(path := toy.work.parent / f"{name}.npz", **shuffled)
    cli("add-run", name, "--work", toy.work, "--validation", path, *flags)


def written(toy, field, *arguments):
    """A field's scores [action, class] in the validation file."""
    out = toy.work.parent / "held.zip"
    cli("submission", "--work", toy.work, "--split=validation", "--out", out, *arguments)
    entries = [entry[field] for entry in read_zip(out)["results"].values()]
    keys = sorted(entries[0])
    return np.array([[entry[key] for key in keys] for entry in entries])


def without_in_train(toy, *names):
    """The toy with no training row that has one of these in its label."""
    header, rows = colours.read_rows(toy.annotations / "train.csv")
    kept = [row for row in rows if not any(name in " ".join(row[2:]) for name in names)]
    colours.write_rows(toy.annotations / "train.csv", header, kept)
    cli(*toy.extract())
    return toy


@pytest.mark.parametrize("folder", ["annotations", "one_label"])
def test_a_class_that_only_validation_has_gets_no_column_and_is_a_miss(learner, tmp_path, folder):
    toy = replace(learner, annotations_name=folder)
    if folder == "one_label":
        toy = replace(toy, work=tmp_path / "one")
    without_in_train(toy, "cut", "open egg")
    train, held = (tapjepa.TokenDataset(toy.work, split) for split in ("train", "validation"))
    names = ["open box", "open cup", "open door", *(f"wash {noun}" for noun in colours.NOUNS)]
    assert train.class_names["action"] == held.class_names["action"] == names
    assert held.sizes == ((2, 4, 7) if folder == "annotations" else (7,))

    # A perfect model knows 7 of the 12 classes, each of which has 5 held-out actions.
    fields = zip(held.fields, held.sizes, strict=True)
    perfect = {f: 9.0 * (held.labels[f][:, None] == np.arange(size)) for f, size in fields}
    expected = dict.fromkeys(["top1", "top5", "mt5r"], pytest.approx(100 * 7 / 12))
    assert tapjepa.metrics(perfect["action"], held.labels["action"]) == expected
    add(toy, "--scores=logits", **perfect)
    assert toy.top1("theirs") == [expected["top1"]]
    if folder == "annotations":
        add(toy, "--scores=logits", name="listed", pairs=held.classes.pairs, **perfect)
        assert toy.top1("listed") == [expected["top1"]]


def test_a_file_with_the_former_columns_is_read_without_its_held_out_pairs(learner):
    labels = tapjepa.TokenDataset(learner.work, "validation").labels["action"]
    without_in_train(learner, "open egg")
    parts = {"verb": np.zeros((IDS, 3)), "noun": np.zeros((IDS, 4))}
    add(learner, "--scores=logits", action=9 * np.eye(12)[labels], **parts)
    assert learner.top1("theirs") == [pytest.approx(100 * 11 / 12)]


def test_hidden_labels_cannot_be_scored():
    with pytest.raises(TapJepaError, match="hidden"):
        tapjepa.metrics(np.eye(2), [-1, -1])


@pytest.mark.parametrize(
    ("kind", "step", "flags"),
    [
        ("logits", 100, []),
        ("logits", 1e6, ["--balanced"]),
        ("logits", 1e-10, ["--balanced"]),
        ("probabilities", 60, ["--balanced"]),
    ],
)
def test_the_order_of_scores_is_kept_at_any_scale(learner, kind, step, flags):
    rng, given = np.random.default_rng(0), {}
    for field, size in (("verb", 3), ("noun", 4), ("action", 12)):
        logits = -step * rng.random((IDS, size)).argsort(axis=1).astype(float)
        given[field] = logits if kind == "logits" else np.exp(logits)
    add(learner, f"--scores={kind}", *flags, **given)
    for field, scores in given.items():
        found = written(learner, field, "--run=theirs", *sets("fusion.action_mix=0"))
        assert np.array_equal(np.argsort(-found), np.argsort(-scores))


@pytest.mark.parametrize("field", ["noun", "action"])
@pytest.mark.parametrize(("kind", "nothing"), [("probabilities", 0), ("logits", -np.inf)])
def test_scores_that_rule_out_every_class_are_refused(learner, field, kind, nothing):
    sizes = {"verb": 3, "noun": 4, "action": 12}
    arrays = {name: np.full((IDS, size), 0.1) for name, size in sizes.items()}
    arrays[field][7] = nothing
    with pytest.raises(TapJepaError, match=f"rules out every {field} for validation"):
        add(learner, f"--scores={kind}", **arrays)


def test_a_challenge_file_of_only_minus_infinity_is_refused(learner, tmp_path):
    document = learner.submit("--split=validation")
    for entry in document["results"].values():
        entry["verb"] = dict.fromkeys(entry["verb"], -np.inf)
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(TapJepaError, match="rules out every verb"):
        cli("add-run", "a", "--work", learner.work, "--validation", path, "--scores=logits")


def test_a_balanced_run_and_a_plain_one_are_each_balanced_once_in_any_order(learner):
    """Both are one model, so their fusion must rank as that model does once it is balanced."""
    without_in_train(learner, "cut box", "cut cup", "cut door")
    rng, counts = np.random.default_rng(0), {"verb": [6, 24, 24], "noun": [12, 12, 12, 18]}
    plain = {field: rng.dirichlet(np.ones(len(some)), IDS) for field, some in counts.items()}
    balanced = {field: np.log(plain[field] / np.add(counts[field], 1)) for field in counts}
    add(learner, "--scores=probabilities", name="plain", **plain)
    add(learner, "--scores=logits", "--balanced", name="balanced", **balanced)
    for runs in (["--run=plain", "--run=balanced"], ["--run=balanced", "--run=plain"]):
        found = written(learner, "verb", *runs, *sets("fusion.prior_power.verb=1"))
        np.testing.assert_allclose(np.diff(found), np.diff(balanced["verb"]), atol=1e-4)
