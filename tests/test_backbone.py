import json
import os
import shutil
import socket
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tapjepa
from tapjepa import TapJepaError
from tapjepa.extract.backbone import catalogue
from tapjepa.extract.backbone.architecture import Architecture
from tapjepa.extract.backbone.checkpoints import Checkpoint, open_checkpoint
from tapjepa.extract.backbone.model import Backbone, target_slice
from tapjepa.extract.backbone.networks import empty_networks
from tests.toys import make_checkpoint

TAGS = {"pretraining": (0, "both"), "jfaa": (1, "encoder"), "meta_eval": (1, "none")}
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 4, 32, 48, 3), np.uint8)
load = partial(tapjepa.load_backbone, heads=2, predictor_heads=2, precision="fp32", device="cpu")


def distance(ours, theirs):
    return float((ours.cpu() - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("name", ["tiny_vjepa2", "tiny_vjepa2_1", "tiny_vjepa2_1_distilled"])
def test_matches_metas_code(shared, name):
    path = shared / "reference/backbone" / f"{name}.pt"
    expected = load_file(path.with_suffix(".expected.safetensors"))
    tags = [tag for tag in TAGS if f"{tag}.encoder" in expected]
    assert len(tags) == (2 if name == "tiny_vjepa2" else 3)
    for tag in tags:
        backbone = load(path, mask_token=TAGS[tag][0], rescale_positions=TAGS[tag][1])
        encoder, predictor = backbone(expected["frames"], expected["gap_seconds"])
        assert distance(encoder, expected[f"{tag}.encoder"]) < 1e-4
        assert distance(predictor, expected[f"{tag}.predictor"]) < 1e-4


def released_shapes(shared):
    released = json.loads((shared / "reference/backbone/checkpoint_shapes.json").read_text())
    assert len(released) == 8
    return released


def hollow_checkpoint(entry, path, without="nothing"):
    """Every tensor at its full shape, all of them views of one number."""
    one = torch.zeros(())
    encoder, predictor = (
        {name: one.expand(shape) for name, shape in entry[network].items() if without not in name}
        for network in ("encoder", "predictor")
    )
    torch.save({entry["encoder_key"]: encoder, "predictor": predictor}, path)
    return open_checkpoint(str(path))


def test_all_eight_released_checkpoints_build(shared, tmp_path):
    for name, entry in released_shapes(shared).items():
        checkpoint = hollow_checkpoint(
            entry, tmp_path / f"{len(name)}{entry['encoder_heads']}{name}"
        )
        architecture = Architecture.of(checkpoint, None, None)
        built = empty_networks(checkpoint, architecture).state_dict()
        assert all(
            list(t.shape) == entry[n.split(".")[0]][n.split(".", 1)[1]] for n, t in built.items()
        )
        assert architecture.encoder.heads == entry["encoder_heads"]
        assert architecture.predictor.heads == entry["predictor_heads"]
        assert architecture.distilled == ("dist" in name)
        assert catalogue.released(name).width == architecture.encoder.width


def test_a_released_model_without_its_last_block_is_refused(shared, tmp_path):
    entry = released_shapes(shared)["vjepa2_1_vitG_384.pt"]
    checkpoint = hollow_checkpoint(entry, tmp_path / "cut.pt", without="predictor_blocks.23.")
    with pytest.raises(TapJepaError, match=r"lacks predictor\.predictor_blocks\.23\."):
        empty_networks(checkpoint, Architecture.of(checkpoint, None, None))


def drop_a_block(_, predictor):
    for name in [name for name in predictor if name.startswith("predictor_blocks.1.")]:
        del predictor[name]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_a_block, r"lacks predictor\.predictor_blocks\.1\."),
        (lambda encoder, _: encoder.update(extra=torch.ones(1)), r"unknown encoder\.extra"),
        (
            lambda encoder, _: encoder.update({"norm.bias": torch.ones(1)}),
            r"misshapen encoder\.norm",
        ),
        (lambda encoder, _: encoder.update(code=os.getcwd), "pickled code"),
    ],
)
def test_loading_is_strict(tmp_path, change, message):
    with pytest.raises(TapJepaError, match=message):
        load(make_checkpoint(tmp_path / "bad.pt", change=change))


def test_a_truncated_checkpoint_is_named(checkpoint, tmp_path):
    (tmp_path / "cut.pt").write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(TapJepaError, match=r"cut\.pt is not a whole checkpoint"):
        load(tmp_path / "cut.pt")


def test_the_number_of_mask_tokens_comes_from_the_weights(checkpoint):
    assert load(checkpoint, mask_token=2)(FRAMES, [1, 1])[1].shape == (2, 6, 32)
    with pytest.raises(TapJepaError, match="has 3 mask tokens"):
        load(checkpoint, mask_token=3)


@pytest.mark.parametrize(
    ("gap", "fps", "slices"),
    [(0.6, 10, 3), (0.599999999, 10, 2), (2.32, 25, 29), (1, 8, 4), (0.249999999, 8, 0), (0, 8, 0)],
)
def test_the_target_slice_is_exact_at_boundaries(gap, fps, slices):
    assert target_slice(16, gap, fps) == 16 + slices


def test_the_predictor_aims_by_frames_not_seconds(checkpoint):
    backbone = load(checkpoint)
    seven_and_two_slices = backbone(FRAMES, [1.75, 0.5])[1]
    assert torch.equal(backbone(FRAMES, torch.tensor([1.4, 0.4]), fps=10)[1], seven_and_two_slices)
    assert not torch.equal(backbone(FRAMES, [1.4, 0.4])[1], seven_and_two_slices)


def test_other_settings_share_the_weights_and_leave_the_original_alone(shared):
    path = shared / "reference/backbone/tiny_vjepa2_1.pt"
    expected, backbone = load_file(path.with_suffix(".expected.safetensors")), load(path)
    other = backbone.with_settings(mask_token=1, rescale_positions="encoder")
    assert other.networks is backbone.networks
    for tag, variant in {"jfaa": other, "pretraining": backbone}.items():
        predicted = variant(expected["frames"], expected["gap_seconds"])[1]
        assert distance(predicted, expected[f"{tag}.predictor"]) < 1e-4
    with pytest.raises(TapJepaError, match="mask_token is 99"):
        backbone.with_settings(mask_token=99)


def test_a_local_file_needs_no_network(checkpoint, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    assert load(checkpoint)(FRAMES, [1, 1])[0].shape == (2, 12, 32)


@pytest.mark.parametrize(("precision", "noise"), [("fp16", 0.005), ("bf16", 0.04)])
def test_every_precision_runs_near_fp32(checkpoint, precision, noise):
    exact = load(checkpoint)(FRAMES, [1, 0.3])
    rough = load(checkpoint, precision=precision)(FRAMES, [1, 0.3])
    assert all(0 < distance(*pair) < noise for pair in zip(rough, exact, strict=True))


@pytest.mark.slow
def test_the_compiled_block_gives_the_eager_tokens(checkpoint, capsys):
    eager = load(checkpoint)
    compiled = Backbone(eager.checkpoint, eager.settings, eager.device, compiled=True)
    for ours, theirs in zip(compiled(FRAMES, [1, 0.3]), eager(FRAMES, [1, 0.3]), strict=True):
        assert distance(ours, theirs) < 1e-5
    assert "Cannot compile" not in capsys.readouterr().err or not shutil.which("g++")


def test_bad_frames_are_refused(checkpoint):
    with pytest.raises(TapJepaError, match="uint8"):
        load(checkpoint)(FRAMES / 255, [1, 1])
    with pytest.raises(TapJepaError, match="2 numbers"):
        load(checkpoint)(FRAMES, [1])
    with pytest.raises(TapJepaError, match="fps must be"):
        load(checkpoint)(FRAMES, [1, 1], fps=0)


def test_the_digest_follows_the_weights_alone(checkpoint, tmp_path):
    ours = open_checkpoint(str(checkpoint))
    assert Checkpoint(tmp_path, dict(reversed(ours.tensors.items())), {}).digest() == ours.digest()
    assert (
        open_checkpoint(str(make_checkpoint(tmp_path / "b.pt", seed=1))).digest() != ours.digest()
    )
