"""`tapjepa import-probe`, on probes in Meta's form with random weights."""
# ruff: noqa: F811

import csv
import json
import shutil
from functools import cache
from itertools import islice

import av
import numpy as np
import pytest
import torch
from PIL import Image

import tapjepa
from tapjepa import TapJepaError
from tapjepa.extract.video.augment import evaluation_pixels
from tapjepa.inference.export import meta_probes
from tests.meta_probes import ABSENT_NOUNS, column_ids, make_probe, probabilities, save_probe
from tests.test_downloads import CUT, server  # noqa: F401
from tests.toys import cli, files_in, flip_a_bit, make_checkpoint, sets

VIT_L = "facebook/vjepa2-vitl-fpc64-256"
read_once = cache(lambda folder, read=meta_probes.read_annotations: read(folder, ["train"]))


@pytest.fixture
def annotations(shared, monkeypatch):
    """Its 67,217 rows are read only once for all the tests."""
    monkeypatch.setattr(meta_probes, "read_annotations", lambda folder, _: read_once(folder))
    return shared / "data/annotations"


@pytest.fixture
def tiny(annotations, checkpoint, tmp_path):
    """Imports a probe for the tiny backbone, whose width is 32."""

    def run(probe, *changes, folder=annotations):
        settings = f"backbone.checkpoint={checkpoint}", "backbone.heads=2", "clip.resolution=32"
        flags = sets(*settings, "backbone.predictor_heads=2", *changes)
        cli("import-probe", probe, "--annotations", folder, "--out", tmp_path / "model", *flags)
        return tmp_path / "model"

    return run


@pytest.fixture
def probe(tmp_path):
    return save_probe(make_probe(32), tmp_path / "probe.pt")


def assert_matches_the_method(model, weights, backbone, frames, resolution, annotations):
    """Every column has its probability, under its id and its name. `frames` are at 8 fps."""
    (prediction,) = tapjepa.load_model(model, device="cpu").predict(frames, fps=8, top=4000)
    pixels = np.stack([evaluation_pixels(Image.fromarray(one), resolution) for one in frames])
    expected = probabilities(weights, torch.cat(backbone(pixels[None], [1.0]), dim=1)[0])
    names = {}
    for field, ids in column_ids(annotations).items():
        guesses = {guess.id: guess for guess in prediction.guesses[field]}
        if field == "action":
            pairs = (key.split(",") for key in ids)
            wanted = [f"{names['verb'][verb]} {names['noun'][noun]}" for verb, noun in pairs]
        else:
            with (annotations / f"EPIC_100_{field}_classes.csv").open() as file:
                names[field] = {row["id"]: row["key"] for row in csv.DictReader(file)}
            wanted = [names[field][key] for key in ids]
        assert [guesses[key].name for key in ids] == wanted
        assert expected[field].max() > 20 * expected[field].min()
        # Logits are rounded to fp16, and a small probability goes with the cube of its score.
        found = [guesses[key].probability for key in ids]
        np.testing.assert_allclose(found, expected[field], rtol=0.007)
    assert sorted(int(guess.id) for guess in prediction.noun[289:]) == list(ABSENT_NOUNS)
    assert sum(guess.probability for guess in prediction.noun[289:]) < 1e-20


def test_every_column_has_the_probability_and_the_name_that_the_method_gives(
    tiny, probe, checkpoint, annotations
):
    backbone = tapjepa.load_backbone(checkpoint, 2, 2, 1, precision="fp32", device="cpu")
    frames = np.random.default_rng(0).integers(256, size=(32, 48, 64, 3), dtype=np.uint8)
    assert_matches_the_method(tiny(probe), make_probe(32), backbone, frames, 32, annotations)


@pytest.mark.slow
def test_so_it_has_at_the_real_shapes_with_the_real_backbone(shared, annotations, tmp_path):
    weights, model = make_probe(1024), tmp_path / "model"
    assert sum(tensor.numel() for tensor in weights.values()) == 53_391_218
    probe = save_probe(weights, tmp_path / "probe.pt")
    # A quarter of the frames takes a fifth of the time. The test above has all 32.
    cli("import-probe", probe, "--annotations", annotations, "--out", model, *sets("clip.frames=8"))
    with av.open(shared / "data/ek100_1080p/P08_05_128.mp4") as container:
        decoded = islice(container.decode(video=0), 0, 64, 8)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded])
    backbone = tapjepa.load_backbone(VIT_L, mask_token=1, precision="fp32", device="cpu")
    assert_matches_the_method(model, weights, backbone, frames, 256, annotations)


@pytest.mark.slow
def test_the_wider_probe_gets_its_own_backbone_without_downloading_it(
    annotations, tmp_path, server
):
    weights = make_probe(1408)
    assert sum(tensor.numel() for tensor in weights.values()) == 98_823_026
    probe = save_probe(weights, tmp_path / "probe.pt")
    cli("import-probe", probe, "--annotations", annotations, "--out", tmp_path / "model")
    recipe = json.loads((tmp_path / "model/model.json").read_text())["recipe"]
    assert (recipe["backbone"]["checkpoint"], recipe["clip"]["resolution"]) == ("vitg-384", 384)
    assert server.requests == 0


def test_the_card_is_plain_about_the_window_and_lists_what_was_changed(tiny, probe, tmp_path):
    card = (tiny(probe) / "README.md").read_text()
    for phrase in ("usually shows the action", "about 14", "not Meta's 32.7", "have not run"):
        assert phrase in card
    assert "clip.resolution=32" in card
    assert str(tmp_path.parent) not in card


def test_other_backbone_weights_are_refused_when_predicting(tiny, probe, tmp_path):
    other = make_checkpoint(tmp_path / "other.pt", seed=1)
    with pytest.raises(TapJepaError, match="not what the probes were trained on"):
        tapjepa.load_model(tiny(probe), checkpoint=other, device="cpu")


def test_another_model_is_never_replaced(tiny, probe):
    before = files_in(tiny(probe))
    with pytest.raises(TapJepaError, match="holds another model"):
        tiny(probe, "clip.frames=4")
    assert files_in(tiny(probe)) == before


def test_a_name_is_downloaded_and_an_interrupted_download_continues(tiny, probe, server):
    server.files, server.cuts = {"ek100-vitl-256.pt": probe.read_bytes()}, [CUT, 0]
    with pytest.raises(TapJepaError, match=r"Cannot download \S+/evals/ek100-vitl-256\.pt"):
        tiny("ek100-vitl-256")
    assert (tiny("ek100-vitl-256") / "model.json").exists()
    assert server.sent == probe.stat().st_size


def test_a_train_file_that_gives_another_order_is_refused(tiny, probe, annotations, tmp_path):
    """New ids keep every pair, and change only the order in which they are met."""
    edited = shutil.copytree(annotations, tmp_path / "edited", copy_function=shutil.copyfile)
    text = (edited / "EPIC_100_train.csv").read_text()
    (edited / "EPIC_100_train.csv").write_text(text.replace("\nP01_", "\nP99_"))
    with pytest.raises(TapJepaError, match=r"EPIC_100_train\.csv gives 3,568 actions in another"):
        tiny(probe, folder=edited)


def test_a_probe_of_another_width_is_refused(tiny, probe, annotations, tmp_path):
    with pytest.raises(TapJepaError, match=r"probe\.pt is a probe of width 32.* have width 1024"):
        cli("import-probe", probe, "--annotations", annotations, "--out", tmp_path / "model")
    with pytest.raises(TapJepaError, match=r"wide\.pt is a probe of width 48.* have width 32"):
        tiny(save_probe(make_probe(48), tmp_path / "wide.pt"))


def resaved(change):
    return lambda path: save_probe(make_probe(32) | change, path)


DAMAGE = {
    "not a whole checkpoint .File is not": lambda path: path.write_bytes(path.read_bytes()[:-999]),
    "not a whole checkpoint .Bad CRC": flip_a_bit,
    "not a checkpoint as torch.save": lambda path: path.write_text("<html>Log in</html>"),
    "not a probe in Meta's form": make_checkpoint,
    "verb_classifier.bias has values that are not finite": resaved(
        {"verb_classifier.bias": torch.full([97], torch.inf)}
    ),
    r"noun_classifier.bias in the shape \[300\]": resaved(
        {"noun_classifier.bias": torch.zeros(300)}
    ),
    "unknown tensor pooler.blocks.3.norm1.bias": resaved(
        {"pooler.blocks.3.norm1.bias": torch.zeros(32)}
    ),
    "lacks the tensor action_classifier.bias": lambda path: save_probe(
        dict(list(make_probe(32).items())[:-1]), path
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_by_name(tiny, probe, tmp_path, message):
    DAMAGE[message](probe)
    with pytest.raises(TapJepaError, match=rf"probe\.pt .*{message}"):
        tiny(probe)
    assert not (tmp_path / "model").exists()


def test_slips_in_the_command_are_named(tiny, probe, tmp_path):
    with pytest.raises(TapJepaError, match=r"No probe vitl\. .*ek100-vitl-256, ek100-vitg-384"):
        tiny("vitl")
    with pytest.raises(TapJepaError, match=r"has no EPIC_100_train\.csv"):
        tiny(probe, folder=tmp_path)
    with pytest.raises(TapJepaError, match=r"train\.loss cannot be set"):
        tiny(probe, "train.loss=cross_entropy")
