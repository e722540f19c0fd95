import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.runs import HOLDOUT, open_runs
from tapjepa.fuse.fusion import Fusion
from tapjepa.inference import probes
from tapjepa.inference.backbone_check import REPEAT, predictor_errors
from tapjepa.inference.export.run import Slimmer
from tapjepa.probe.models.build_and_run import ProbeRunner
from tests import colours, videos
from tests.conftest import copy_of
from tests.toys import (
    SETTINGS,
    cli,
    files_in,
    make_checkpoint,
    printed,
    printed_json,
    sets,
)

FIELDS = ("verb", "noun", "action")


def frames_of(path):
    with av.open(path) as container:
        for frame in container.decode(video=0):
            yield frame.time, frame.to_ndarray(format="rgb24")


def assert_gives(predictions, written, tolerance):
    """The tolerance must be far below what tells the two clips apart."""
    errors = {}
    for prediction, own in zip(predictions, written, strict=True):
        for other in written:
            guesses = [(field, guess) for field in FIELDS for guess in getattr(prediction, field)]
            errors[own is other] = max(
                errors.get(own is other, 0), *(abs(g.score - other[f][g.id]) for f, g in guesses)
            )
        assert all(
            max(own[f].values()) - getattr(prediction, f)[0].score < tolerance for f in FIELDS
        )
    assert errors[True] < tolerance < errors[False] / 10


@pytest.mark.parametrize(("balance", "tolerance"), [("off", 0.002), ("auto", 0.01)])
def test_predict_gives_the_pipelines_own_scores(learnt, balance, tolerance):
    written = learnt.submit(*sets(f"fusion.balance={balance}"))["results"]
    predictions = tapjepa.predict(
        learnt.video("test0"),
        [5.875, 2.875],
        work=learnt.work,
        balanced=balance == "auto",
        device="cpu",
    )
    assert [prediction.at for prediction in predictions] == [5.875, 2.875]
    assert_gives(predictions, [written["test0@5.875"], written["test0@2.875"]], tolerance)


def test_each_fields_probabilities_sum_to_one(trained, model):
    (prediction,) = model.predict(trained.video("P01_103"), 3, top=10_000)
    for field in FIELDS:
        assert sum(guess.probability for guess in getattr(prediction, field)) == pytest.approx(1)


def test_an_exported_model_needs_no_cache(trained, tmp_path):
    toy, model = copy_of(trained, tmp_path), tmp_path / "model"
    cli("export", "--work", toy.work, "--out", model)
    shutil.rmtree(toy.work)
    assert {path.suffix for path in model.rglob("*.*")} == {".json", ".safetensors", ".md"}
    assert "4 frames at 8 fps and 32 px" in (model / "README.md").read_text()
    line = ["predict", toy.video("P01_103"), "--every", 1.5, "--device=cpu"]
    pictures = ["--picture", tmp_path / "p.png", "--timeline", tmp_path / "t.png"]
    exported = printed_json(*line, "--model", model, *pictures)
    assert exported == printed_json(*line, "--work", trained.work)
    assert [prediction["at"] for prediction in exported] == [1.5, 3.0, 4.5]
    assert printed_json(*line, "--model", model, "--start=2", "--stop=3") == exported[1:2]
    assert all(Image.open(tmp_path / name).width > 800 for name in ("p.png", "t.png"))


def test_several_runs_are_all_exported(learner, tmp_path):
    cli(*learner.train("train.loss=cross_entropy", "probe.replicas=1", "train.epochs=2"), "--run=b")
    both = ["--run=default", "--run=b"]
    cli("export", "--work", learner.work, *both, "--out", tmp_path / "model")
    written = learner.submit(*both, *sets("fusion.balance=off"))["results"]
    predictions = tapjepa.load_model(tmp_path / "model", device="cpu").predict(
        learner.video("test0"), [5.875, 2.875]
    )
    assert_gives(predictions, [written["test0@5.875"], written["test0@2.875"]], 0.002)


def test_export_never_replaces_another_model_or_any_other_file(trained, tmp_path):
    cli("export", "--work", trained.work, "--out", model := tmp_path / "model")
    cli("export", "--work", trained.work, "--out", model)
    (tmp_path / "README.md").write_text("Mine.")
    before = files_in(tmp_path)
    for out in (model, tmp_path, trained.work / "runs/default"):
        with pytest.raises(TapJepaError, match="Give a new --out"):
            cli("export", "--work", trained.work, "--run=alone", "--out", out)
    assert files_in(tmp_path) == before


def test_an_averaged_export_has_the_mean_weights_and_says_what_it_costs(learnt, tmp_path):
    out = printed(
        "export",
        "--work",
        learnt.work,
        "--out",
        tmp_path / "m",
        "--average",
        "--replicas=1",
        "--device=cpu",
    )
    assert "This model has 1 of the 6 probes" in out
    assert out.split("action top-1")[1].split()[::3][:4] == ["8.33", "100.00", "100.00", "0.00"]
    (path,) = tmp_path.rglob("*.safetensors")
    epochs = [
        load_file(learnt.work / f"runs/default/replica1/epoch{e}.safetensors") for e in (4, 5, 6)
    ]
    means = {
        name: torch.stack([e[name].float() for e in epochs]).mean(0).half() for name in epochs[0]
    }
    torch.testing.assert_close(load_file(path), means)
    assert "action top-1" in (tmp_path / "m/README.md").read_text()
    (prediction,) = tapjepa.predict(
        learnt.video("train0"), 1.875, model=tmp_path / "m", device="cpu"
    )
    assert (
        prediction.action[0].name.replace(" ", ",")
        in (learnt.annotations / "train.csv").read_text().splitlines()[1]
    )


def test_an_averaged_export_is_judged_on_the_scores_that_it_gives(learnt, tmp_path):
    (run,) = open_runs(learnt.work, ["default"])
    settings = run.recipe.updated({"fusion.balance": "off"}).fusion
    judged = Slimmer(Fusion([run], settings), True, [1], "cpu", tmp_path).fusion
    slim = ["--average", "--replicas=1", "--device=cpu"]
    cli("export", "--work", learnt.work, "--out", tmp_path / "m", *slim)
    model = tapjepa.load_model(tmp_path / "m", device="cpu")
    (prediction,) = model.predict(learnt.video("validation0"), 2.875)
    scores = judged.scores(HOLDOUT)[judged.held_out.ids.index("validation0@2.875")]
    verbs = {guess.name: guess.score for guess in prediction.verb}
    assert verbs == pytest.approx(dict(zip(colours.VERBS, scores, strict=False)), abs=0.002)


def test_probes_are_loaded_once_and_those_that_do_not_fit_give_the_same(
    trained, model, monkeypatch
):
    video, loads, load = trained.video("P04_101"), [], ProbeRunner.load_probe
    monkeypatch.setattr(ProbeRunner, "load_probe", lambda *given: loads.append(1) or load(*given))
    expected = model.predict(video, every=0.5)
    assert not loads
    monkeypatch.setattr(probes, "MOST_MEMORY_FOR_PROBES", 0)
    assert tapjepa.predict(video, every=0.5, work=trained.work, device="cpu") == expected
    assert len(loads) == 4


def test_what_cannot_be_predicted_is_refused(trained, model, tmp_path):
    video, other = trained.video("P04_101"), make_checkpoint(tmp_path / "other.pt", seed=1)
    frames = videos.write_folder(tmp_path / "P01_01", range(40))
    cases = [
        (video, {"at": 0.5}, "from 1 to"),
        (video, {"at": 9}, "ends at 4.000 s"),
        (video, {}, "--at or --every"),
        (video, {"every": 1e-9}, "at least 0.01"),
        (other, {"at": 2}, "is not a video"),
        (frames, {"at": 2}, "--fps"),
        (np.zeros((9, 32, 32, 3), np.uint8), {}, "rate as fps"),
        (np.zeros((9, 32, 32, 3)), {"fps": 8}, "must be uint8"),
        (np.zeros((9, 32, 32, 3), np.uint8), {"fps": 8, "at": 5}, "end before 4.000 s"),
    ]
    for source, options, message in cases:
        with pytest.raises(TapJepaError, match=message):
            model.predict(source, **options)
    assert model.predict(frames, 4, fps=10)[0].frame_times == [2.6, 2.7, 2.8, 3.0]
    with pytest.raises(TapJepaError, match="must rise"):
        list(model.watch([(1, videos.numbered(0)), (0.5, videos.numbered(0))]))
    with pytest.raises(TapJepaError, match="not what the probes were trained on"):
        tapjepa.load_model(work=trained.work, checkpoint=other)


def test_a_video_that_is_replaced_is_read_anew(trained, model, tmp_path):
    path = shutil.copy(trained.video("P04_101"), tmp_path / "a.mp4")
    model.predict(path, 3)
    videos.write_video(path, videos.steady(10, 4))
    assert model.predict(path, 3)[0].frame_times == [1.6, 1.7, 1.8, 2.0]


def test_the_backbone_check_covers_each_setting_but_no_distilled_model(shared, extracted):
    def errors(name):
        checkpoint = f"backbone.checkpoint={shared}/reference/backbone/{name}.pt"
        recipe = Recipe().with_sets([*SETTINGS, checkpoint])
        return predictor_errors(extracted.video("P04_101"), [], recipe, "cpu")

    ways = (REPEAT, "mask token 0", "mask token 1")
    found = errors("tiny_vjepa2_1")
    assert list(found) == [
        (setting, way) for setting in ("both", "encoder", "none") for way in ways
    ]
    assert len(set(found.values())) == 8
    with pytest.raises(TapJepaError, match="does not apply to a distilled model"):
        errors("tiny_vjepa2_1_distilled")
