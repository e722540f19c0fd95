"""The real ViT-L weights, real footage, and the package as users install it."""

import os
import re
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import tapjepa
from tapjepa.core.nn.codec import decode, encode
from tapjepa.core.store.layout import Layout
from tapjepa.extract.backbone.catalogue import fetch
from tapjepa.extract.video.augment import evaluation_pixels
from tests.test_backbone import distance
from tests.test_submission import assert_valid
from tests.toys import read_zip

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
MINI_TEST_IDS = ["P28_902_0", "P28_902_1", "P30_77_0", "P30_77_1", "P01_82_0"]
VIT_L = "facebook/vjepa2-vitl-fpc64-256"
SMALL_CLIPS = f"backbone.checkpoint={VIT_L} clip.frames=4 clip.resolution=96"


@pytest.fixture(scope="module")
def footage(shared):
    """Eight real frames at 256 px, and our fp32 tokens for them with mask token 1."""
    with av.open(shared / "data/ek100_1080p/P08_05_128.mp4") as container:
        images = [frame.to_image() for frame in container.decode(video=0)][:60:8]
    frames = np.stack([evaluation_pixels(image, 256) for image in images])[None]
    backbone = tapjepa.load_backbone(VIT_L, mask_token=1, precision="fp32", device="cpu")
    return frames, *backbone(frames, [1.0])


@torch.no_grad()
def test_matches_transformers_on_the_real_weights(footage):
    from transformers import VJEPA2Model

    frames, encoder, predictor = footage
    pixels = (frames / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    peer = VJEPA2Model.from_pretrained(fetch(VIT_L)).eval()
    after_16 = []
    peer.encoder.layer[16].register_forward_pre_hook(lambda _, inputs: after_16.append(inputs[0]))
    observed = peer.encoder(
        torch.from_numpy(pixels).float().permute(0, 1, 4, 2, 3)
    ).last_hidden_state
    masks = [torch.arange(1024)[None]], [torch.arange(8 * 256, 9 * 256)[None]]
    assert distance(encoder, observed) < 1e-4
    inner, _ = tapjepa.load_backbone(VIT_L, precision="fp32", depth=0.67, predictor=False)(
        frames, [1]
    )
    assert distance(inner, peer.encoder.layernorm(after_16[0])) < 1e-4
    assert distance(predictor, peer.predictor(observed, *masks).last_hidden_state) < 1e-4


def test_8_bit_tokens_are_within_one_percent(footage):
    layout, tokens = Layout(8, 16, 1024, 8, 0, "space"), torch.cat(footage[1:], dim=1)
    stored = decode(encode(tokens, layout), layout)
    assert distance(stored[:, :1024], tokens[:, :1024]) < 0.01
    assert distance(stored[:, 1024:], tokens[:, 1024:]) < 0.01


def test_int8_tokens_point_the_way_that_float_ones_do(footage):
    exact, ours = (
        tapjepa.load_backbone(
            VIT_L, precision="fp32", device="cpu", depth=0.67, predictor=False, products=products
        )(footage[0], [1])[0]
        for products in ("float", "int8")
    )
    # Half a grey level of noise on the pixels moves the last block's tokens by 30%.
    assert 0.01 < distance(ours, exact) < 0.3


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("demo", "cache.draws=2 train.epochs=3"),
        ("full", f"{SMALL_CLIPS} probe.replicas=2 train.epochs=2"),
        ("fast", f"{SMALL_CLIPS} train.epochs=3"),
    ],
)
def test_the_three_make_targets_on_real_footage(shared, tmp_path, recipe, settings):
    mini, work = shared / "data/mini", tmp_path / "my work's folder"
    inputs = [f"DATA={mini}", f"ANNOTATIONS={mini}/annotations", f"RECIPE={recipe}"]
    for target in (
        ["extract", *inputs, f"SET={settings}"],
        ["train-probes", "GPUS=2"],
        ["submission"],
    ):
        subprocess.run(["make", *target, f"WORK={work}"], cwd=ROOT, check=True)
    assert_valid(read_zip(work / "runs/default/submission.zip"), MINI_TEST_IDS)


@pytest.mark.parametrize(("card", "precision"), [("H100", "bf16"), ("T4", "fp16")])
@pytest.mark.parametrize(
    ("recipe", "products"), [("full", "float"), ("fast", "auto"), ("fast", "int8")]
)
def test_the_three_make_targets_through_the_cuda_branch(
    shared, tmp_path, card, precision, recipe, products
):
    """A small V-JEPA 2.1 model, since a CPU is slow in 16 bits."""
    mini, tiny = shared / "data/mini", shared / "reference/backbone/tiny_vjepa2_1.pt"
    settings = f"backbone.checkpoint={tiny} backbone.heads=2 backbone.predictor_heads=2"
    settings += " clip.resolution=64 probe.heads=2 probe.replicas=2 train.epochs=2"
    settings += f" backbone.products={products}"
    inputs = [f"DATA={mini}", f"ANNOTATIONS={mini}/annotations", f"RECIPE={recipe}"]
    common = [
        f"TAPJEPA={sys.executable} -m tests.on_simulated_gpu {card}",
        "GPUS=1",
        f"WORK={tmp_path}",
    ]
    first_lines = [
        subprocess.run(
            ["make", *target, *common], cwd=ROOT, check=True, capture_output=True, text=True
        ).stderr.splitlines()[0]
        for target in (
            ["extract", *inputs, f"SET={settings}"],
            ["train-probes"],
            ["submission"],
        )
    ]
    int8 = " with int8 products" * (products == "int8")
    assert re.fullmatch(rf"Extracting on cuda:0 \(.*{card}.*\) in fp16{int8}\.", first_lines[0])
    assert re.fullmatch(rf"Training on cuda:0 \(.*{card}.*\) in {precision}\.", first_lines[1])
    assert_valid(read_zip(tmp_path / "runs/default/submission.zip"), MINI_TEST_IDS)


def test_the_wheel_installs_one_package_whose_demo_beats_the_baseline_without_decord(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"tapjepa"}

    # A new environment that borrows this one's libraries, but not its tapjepa or decord.
    python, libraries = tmp_path / "env/bin/python", tmp_path / "libraries"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--no-deps", wheel], check=True)
    libraries.mkdir()
    for library in Path(site.getsitepackages()[0]).iterdir():
        if not re.search("tapjepa|decord", library.name):
            (libraries / library.name).symlink_to(library)
    environment = os.environ | {"PYTHONPATH": str(libraries)}
    demo = [python.with_name("tapjepa"), "demo"]
    out = subprocess.check_output(demo, cwd=tmp_path, env=environment, text=True)

    baseline, ours = (
        float(re.findall(r"([\d.]+) \[", re.search(f"^{row} .*", out, re.MULTILINE)[0])[2])
        for row in ("frequency baseline", "balanced")
    )
    assert ours >= 3 * baseline
    assert "History is used" in out
    assert "rendered" in out
    assert (tmp_path / "demo/work/runs/default/report.html").exists()
