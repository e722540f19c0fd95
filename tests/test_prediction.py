import json
import shutil

import pytest
from PIL import Image

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.recipe import FIELDS, Recipe
from tapjepa.inference.backbone_check import REPEAT, predictor_errors
from tests.conftest import copy_of
from tests.toys import SETTINGS, cli, make_checkpoint, sets


@pytest.mark.parametrize("balance", ["off", "auto"])
def test_predict_gives_the_pipelines_own_scores(trained, balance):
    written = trained.submit(*sets(f"fusion.balance={balance}"))["results"]
    video, balanced = trained.video("P04_101"), balance == "auto"
    late, early = tapjepa.predict(
        video, [3.5, 2.26], work=trained.work, balanced=balanced, device="cpu"
    )
    for prediction, name in ((late, "P04_101_3"), (early, "P04_101_2")):
        for field in FIELDS:
            scores = {guess.id: guess.score for guess in getattr(prediction, field)}
            assert scores == pytest.approx({k: written[name][field][k] for k in scores}, abs=0.01)
            assert max(scores.values()) == pytest.approx(
                max(written[name][field].values()), abs=0.01
            )


def test_an_exported_model_needs_no_cache(trained, tmp_path, capsys):
    toy, model = copy_of(trained, tmp_path), tmp_path / "model"
    cli("export", "--work", toy.work, "--out", model)
    shutil.rmtree(toy.work)
    assert {path.suffix for path in model.rglob("*.*")} == {".json", ".safetensors"}
    outputs = []
    for origin in (["--model", model], ["--work", trained.work]):
        capsys.readouterr()
        picture = ["--picture", tmp_path / "p.png"]
        cli("predict", toy.video("P01_103"), "--every", 1.5, *origin, "--json", *picture)
        outputs.append(json.loads(capsys.readouterr().out))
    assert outputs[0] == outputs[1]
    assert [prediction["at"] for prediction in outputs[0]] == [1.5, 3.0]
    assert Image.open(tmp_path / "p.png").width > 800


def test_what_cannot_be_predicted_is_refused(trained, tmp_path):
    video, other = trained.video("P04_101"), make_checkpoint(tmp_path / "other.pt", seed=1)
    cases = [
        (video, {"at": 0.5}, "from 1 to"),
        (video, {"at": 9}, "ends at 4.000 s"),
        (video, {}, "--at or --every"),
        (video, {"every": 1e-9}, "at most 20,000"),
        (video, {"at": 2, "checkpoint": other}, "not what the probes were trained on"),
        (other, {"at": 2}, "is not a video"),
    ]
    for path, options, message in cases:
        with pytest.raises(TapJepaError, match=message):
            tapjepa.predict(path, work=trained.work, **options)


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
