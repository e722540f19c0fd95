"""A probe, a training loop and scores of one's own."""

import json
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, default_collate

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.store.runs import open_runs
from tests import jobs
from tests.conftest import copy_of
from tests.own_probes import MeanProbe
from tests.test_processes import stop_in_the_second_epoch
from tests.toys import cli, printed_json, read_zip, sets

OWN = ("probe.module=tests.own_probes:MeanProbe", "train.loss=cross_entropy")


def documented_code(heading):
    page = (Path(__file__).parents[1] / "docs/own-code.md").read_text()
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) < 30
    return code


def test_the_documented_probe_learns_the_toy(learner, tmp_path, monkeypatch):
    (tmp_path / "my_probe.py").write_text(documented_code("Your own probe"))
    monkeypatch.syspath_prepend(tmp_path)
    cli(*learner.train("probe.module=my_probe:MeanProbe", "train.loss=cross_entropy"), "--run=mine")
    assert learner.top1("mine") == [100]


def test_the_documented_loop_learns_the_toy_and_becomes_a_run(learner, monkeypatch):
    monkeypatch.chdir(learner.work.parent)
    torch.manual_seed(0)
    exec(documented_code("Your own loop"), {})
    cli("add-run", "mine", "--validation=mine.npz", "--scores=logits")
    assert learner.top1("mine") == [100]


def test_a_team_scores_with_the_batch_statistics_that_it_saves(learner):
    jobs.run([*learner.train(*OWN, "probe.replicas=1", "train.epochs=1"), "--run=team"], 2)
    folder, data = learner.work / "runs/team/replica0", tapjepa.TokenDataset(learner.work, "test")
    probe = MeanProbe(data.token_width, data.sizes).eval()
    probe.load_state_dict(load_file(folder / "epoch1.safetensors"))
    with torch.no_grad():
        expected = probe(torch.stack([item["tokens"] for item in data]))
    np.testing.assert_allclose(np.load(folder / "epoch1.test.npy"), expected, atol=0.004)


def test_ones_own_probe_has_plain_buffers_and_dropout_resumes_and_exports(learner, tmp_path):
    short = learner.train(*OWN, "train.batch_clips=24")
    cli(*short, "--run=whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*short, "--run=resumed")
    jobs.run([*learner.train(), "--run=resumed"], processes=2)
    assert learner.scores("resumed") == learner.scores("whole")

    first, second = (
        load_file(learner.work / f"runs/whole/replica{n}/epoch6.safetensors") for n in (0, 1)
    )
    assert first["norm.num_batches_tracked"] == 6 * 3
    tokens = torch.stack(
        [item["tokens"].mean(0) for item in tapjepa.TokenDataset(learner.work, "train")]
    )
    torch.testing.assert_close(
        first["norm.running_mean"], tokens.mean(0) * (1 - 0.9**18), atol=0.03, rtol=0
    )
    assert (first["frozen"] == 1).all()
    assert not torch.equal(first["layers.0.weight"], second["layers.0.weight"])

    cli("export", "--work", learner.work, "--run=whole", "--out", tmp_path / "model", "--average")
    cli("report", "--work", learner.work, "--run=whole")
    model = tapjepa.load_model(tmp_path / "model", device="cpu")
    assert model.predict(learner.video("test0"), 3.875) == model.predict(
        learner.video("test0"), 3.875
    )
    assert learner.top1("whole") == [100]


def test_dropout_is_on_in_training_and_differs_from_step_to_step(learner):
    cli(*learner.train(*OWN, "train.batch_clips=72", "train.learning_rate=1e-12"), "--run=a")
    steps = (learner.work / "runs/a/replica0/steps.jsonl").read_text().splitlines()
    assert np.abs(np.diff([json.loads(step)["loss"] for step in steps])).min() > 1e-4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tests.own_probes:not_a_module", "not a subclass"),
        ("tests.own_probes:WrongShape", r"must give logits \[B, sum\(sizes\)\]"),
        ("torch.nn:Bilinear", "Cannot build"),
        ("no_such_package.probe:Probe", "cannot be imported"),
        ("this:Probe", "own library"),
        ("pip.__main__:Probe", "must be like"),
        ("probe.py", "must be like"),
    ],
)
def test_only_a_module_that_fits_is_accepted_and_the_name_stays_free(learner, name, message):
    with pytest.raises(TapJepaError, match=message):
        cli(*learner.train(f"probe.module={name}"), "--run=a")
    assert not (learner.work / "runs/a").exists()


def test_code_that_comes_with_a_run_or_a_model_is_never_run(learner, tmp_path, monkeypatch):
    (package := tmp_path / "code/gift").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "probe.py").write_text("from tests.own_probes import MeanProbe\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(package.parent)
        cli(*learner.train("probe.module=gift.probe:MeanProbe", "train.epochs=1"), "--run=a")
    cli("export", "--work", learner.work, "--run=a", "--out", model := tmp_path / "model")
    (package / "__init__.py").write_text("raise AssertionError('It ran.')")
    for name in ("gift", "gift.probe"):
        del sys.modules[name]
    for folder, origin in (
        (model, {"model": model}),
        (learner.work / "runs/a", {"work": learner.work, "run": "a"}),
    ):
        package = package.rename(folder / "gift")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            with pytest.raises(TapJepaError, match="never run"):
                tapjepa.load_model(**origin, device="cpu")


def test_the_dataset_has_each_epochs_view_also_in_persistent_workers(extracted):
    data, reader = (
        tapjepa.TokenDataset(extracted.work, "train"),
        tapjepa.open_tokens(extracted.work, "train"),
    )
    assert len(data) == len({name.split("/")[-1] for name in extracted.chunks() if "train" in name})
    loader = DataLoader(data, batch_size=12, num_workers=1, persistent_workers=True)
    for epoch, draw in enumerate([None, 0, None, 1]):
        data.set_epoch(epoch)
        (batch,) = loader
        clip = reader.read(batch["id"][2], draw)
        assert np.array_equal(batch["tokens"][2], np.vstack([clip.encoder, clip.predictor]))
    row = next(
        line
        for line in (extracted.annotations / "EPIC_100_train.csv").read_text().splitlines()
        if data[2]["id"] in line
    )
    verb, noun = map(int, row.split(",")[-2:])
    assert (data[2]["verb"], data[2]["noun"]) == (verb, noun)
    assert data.class_names["action"][data[2]["action"]] == f"verb {verb} noun {noun}"
    assert tapjepa.TokenDataset(extracted.work, "test")[0]["verb"] == -1


def test_a_batch_has_what_a_subclass_or_a_collate_function_made_of_its_items(extracted):
    class Doubled(tapjepa.TokenDataset):
        def __getitem__(self, index):
            item = super().__getitem__(index)
            return item | {"tokens": 2 * item["tokens"]}

    def doubling(items):
        for item in items:
            item["tokens"] = 2 * item["tokens"]
        return default_collate(items)

    def first_batch(data, collate=None):
        return next(iter(DataLoader(data, batch_size=3, collate_fn=collate)))

    data = tapjepa.TokenDataset(extracted.work, "train")
    expected = torch.stack([data[index]["tokens"] for index in range(3)])
    assert torch.equal(first_batch(data)["tokens"], expected)
    assert first_batch(data)["verb"].tolist() == data.labels["verb"][:3].tolist()
    assert torch.equal(first_batch(Doubled(extracted.work, "train"))["tokens"], 2 * expected)
    assert torch.equal(first_batch(data, doubling)["tokens"], 2 * expected)
    backwards = first_batch(data, lambda items: default_collate(items[::-1]))
    assert torch.equal(backwards["tokens"], expected.flip(0))


def softmaxed(document):
    for entry in document["results"].values():
        for field, scores in entry.items():
            powers = np.exp(np.array(list(scores.values())) - max(scores.values()))
            entry[field] = dict(zip(scores, powers / powers.sum(), strict=True))
    return document


@pytest.mark.parametrize("kind", ["logits", "probabilities", "no action scores"])
def test_another_models_file_ranks_as_evaluate_says_and_fuses(trained, tmp_path, kind):
    toy = copy_of(trained, tmp_path)
    documents = {
        split: toy.submit("--run=alone", f"--split={split}") for split in ("validation", "test")
    }
    rng = np.random.default_rng(0)
    for split, document in documents.items():
        for entry in document["results"].values():
            for field in ("verb", "noun", "action"):
                entry[field] = {
                    key: rng.normal() + 3 * (place < 9) for place, key in enumerate(entry[field])
                }
            if kind == "no action scores":
                del entry["action"]
        (tmp_path / f"{split}.json").write_text(
            json.dumps(softmaxed(document) if kind == "probabilities" else document)
        )
    files = ["--validation", tmp_path / "validation.json", "--test", tmp_path / "test.json"]
    scores = "probabilities" if kind == "probabilities" else "logits"
    cli("add-run", "theirs", "--work", toy.work, *files, "--scores", scores)
    (row,) = toy.compare("theirs", *sets("fusion.balance=off"))
    figures = printed_json("evaluate", files[1], "--annotations", toy.annotations)["overall"]
    assert {field: some["mt5r"] for field, some in row["metrics"].items()} == pytest.approx(figures)

    off = sets("fusion.balance=off", "fusion.replica_weights.verb=0,0,1")
    fused = toy.submit("--run=alone", "--run=theirs", *off)["results"]["P04_101_3"]["verb"]
    given = documents["test"] if kind == "probabilities" else softmaxed(documents["test"])
    assert fused == pytest.approx(given["results"]["P04_101_3"]["verb"], abs=1e-6)
    with pytest.raises(TapJepaError, match="exists"):
        cli("add-run", "alone", "--work", toy.work, *files, "--scores", scores)
    with pytest.raises(TapJepaError, match="no probes"):
        cli("export", "--work", toy.work, "--run=theirs", "--out", tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays.pop("ids"), "lacks the array ids"),
        (lambda arrays: arrays.update(ids=arrays["ids"][::-1].astype(object)), "plain arrays"),
        (
            lambda arrays: arrays.update(verb=arrays["verb"][:, 1:]),
            r"verb must be numbers \[60, 3\]",
        ),
        (lambda arrays: arrays["noun"].fill(np.nan), "NaN"),
        (lambda arrays: arrays["noun"].fill(-2), "not probabilities"),
        (lambda arrays: arrays["ids"].put(0, "x"), "lacks 1 of 60 actions"),
    ],
)
def test_faulty_arrays_are_refused(learner, tmp_path, change, message):
    ids = np.array(tapjepa.TokenDataset(learner.work, "validation").ids)
    change(arrays := {"ids": ids, "verb": np.zeros((60, 3)), "noun": np.zeros((60, 4))})
    np.savez(path := tmp_path / "scores.npz", **arrays)
    with pytest.raises(TapJepaError, match=message):
        cli("add-run", "a", "--work", learner.work, "--validation", path, "--scores=probabilities")
    assert not (learner.work / "runs/a").exists()


def test_the_challenge_writer_takes_arrays(tmp_path):
    verb, noun = np.float32([[0, 2], [1, 0]]), torch.tensor([[0.0, 1, 5], [3, 0, 1]])
    tapjepa.write_challenge(path := tmp_path / "a.zip", ["a", "b"], verb, noun)
    best = [
        max(entry["action"], key=entry["action"].get)
        for entry in read_zip(path)["results"].values()
    ]
    assert best == ["1,2", "0,0"]
    tapjepa.write_challenge(path, ["a", "b"], verb, noun, [[1, 2], [4, 3]], pairs=[[1, 1], [0, 2]])
    first = read_zip(path)["results"]["a"]["action"]
    assert (first["1,1"], first["0,2"], len(first)) == (1, 2, 6)


def add_constant_run(toy, verbs, *flags):
    """A model that gives every validation action the same scores."""
    ids = tapjepa.TokenDataset(toy.work, "validation").ids
    arrays = {"verb": np.tile(verbs, (60, 1)), "noun": np.full((60, 4), 0.25)}
    np.savez(path := toy.work.parent / "constant.npz", ids=ids, **arrays)
    cli("add-run", "constant", "--work", toy.work, "--validation", path, *flags)


def test_another_models_scores_weigh_as_much_as_a_whole_run(learner):
    add_constant_run(learner, [0.5, 0.3, 0.2], "--scores=probabilities")
    cli(*learner.train("train.loss=cross_entropy"), "--run=ours")

    def verbs(*runs):
        out = learner.work.parent / "held.zip"
        line = ["submission", "--work", learner.work, "--split=validation", "--out", out]
        cli(*line, *runs, *sets("fusion.balance=off"))
        with zipfile.ZipFile(out) as archive:
            results = json.loads(archive.read(archive.namelist()[0]))["results"]
        return np.array([list(entry["verb"].values()) for entry in results.values()])

    expected = (verbs("--run=ours") + np.array([0.5, 0.3, 0.2])) / 2
    np.testing.assert_allclose(verbs("--run=ours", "--run=constant"), expected, atol=1e-5)
    with pytest.raises(TapJepaError, match="added without --test"):
        learner.submit("--run=ours", "--run=constant")


def test_probabilities_are_not_taken_for_logits_and_balanced_scores_stay_as_they_are(learner):
    with pytest.raises(TapJepaError, match="Try --scores probabilities"):
        add_constant_run(learner, [0.5, 0.3, 0.2], "--scores=logits")
    add_constant_run(learner, [5, 3, 2], "--scores=logits", "--balanced")
    (run,) = open_runs(learner.work, ["constant"])
    assert run.recipe.fusion.balance == "off"


def test_batch_normalisation_never_gets_a_single_clip(learner):
    cli(*learner.train(*OWN, "train.batch_clips=71", "train.epochs=1"), "--run=odd")
    assert len((learner.work / "runs/odd/replica0/steps.jsonl").read_text().splitlines()) == 2


def test_metrics_take_any_tensor_and_refuse_a_label_that_has_no_column():
    scores = torch.eye(3, dtype=torch.bfloat16, requires_grad=True)
    assert tapjepa.metrics(scores, [0, 1, 2])["top1"] == 100
    with pytest.raises(TapJepaError, match="from 0 to 2"):
        tapjepa.metrics(scores, [1, 2, 3])
