"""An inner block, no predictor, int8 products and few bits, wherever tokens go."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.recipe import BackboneSettings
from tapjepa.core.store import lineage
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.extract.backbone.int8 import Int8Projection
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.backbone.precision import resolve_products
from tapjepa.probe.models.shape import ProbeShape
from tests.test_backbone import FRAMES, distance, load
from tests.test_training import assert_same_up_to_rounding
from tests.toys import cli, make_checkpoint, printed, printed_json, sets

CHEAP = ["backbone.depth=0.5", "backbone.predictor=false", "backbone.products=int8", "cache.bits=1"]
FORMAT_2_FACTS = {
    *("clip.frames", "clip.resolution", "clip.fps", "clip.gap", "cache.flip", "cache.bits"),
    *("cache.max_tokens", "cache.compression", "cache.seed", "backbone.mask_token"),
    *("backbone.rescale_positions", "the digest of backbone.checkpoint", "backbone.heads"),
    *("backbone.predictor_heads", "backbone.precision", "window", "augmentation", "derived_from"),
}


def test_a_store_refuses_clips_with_a_fact_that_it_lacks(toy, monkeypatch):
    before, fingerprint = toy.chunks(), Backbone.fingerprint
    monkeypatch.setattr(Backbone, "fingerprint", lambda self: fingerprint(self) | {"novelty": 2})
    with pytest.raises(TapJepaError, match="novelty was not recorded and is now 2"):
        cli(*toy.extract("cache.draws=3"))
    assert toy.chunks() == before

    monkeypatch.setitem(lineage.FORMER_VALUES, "novelty", 2)
    cli(*toy.extract("cache.draws=3"))
    assert toy.chunks().items() > before.items()


def test_every_fact_that_format_2_lacked_has_a_former_value(extracted):
    facts = TokenStore(Work.open(extracted.work)).fingerprint
    assert facts.keys() - FORMAT_2_FACTS <= lineage.FORMER_VALUES.keys()


@pytest.mark.parametrize("setting", CHEAP)
def test_tokens_of_two_kinds_are_never_mixed(learner, setting):
    name = setting.partition("=")[0]
    with pytest.raises(TapJepaError, match=f"{name} was"):
        cli(*learner.extract("cache.draws=1", setting))
    shutil.rmtree(learner.work / "tokens.zarr")
    cli(*learner.extract(setting))
    with pytest.raises(TapJepaError, match=f"stale: {name} was"):
        learner.submit()


@pytest.mark.parametrize(
    ("depth", "total", "blocks"),
    [(0.67, 24, 16), (0.75, 48, 36), (0.66, 48, 32), (0.5, 5, 3), (0.001, 24, 1), (1, 40, 40)],
)
def test_the_depth_is_rounded_to_the_nearest_block(depth, total, blocks):
    assert BackboneSettings(depth=depth).blocks(total) == blocks


def test_an_inner_block_gives_the_tokens_of_an_encoder_that_ends_there(checkpoint, tmp_path):
    def cut(encoder, _):
        for name in [name for name in encoder if name.startswith("blocks.1.")]:
            del encoder[name]

    expected, _ = load(make_checkpoint(tmp_path / "cut.pt", change=cut))(FRAMES, [1, 2])
    alone = load(checkpoint, depth=0.5, predictor=False)
    encoder, nothing = alone(FRAMES, [1, 2])
    assert torch.equal(encoder, expected)
    assert nothing.shape == (2, 0, 32)
    assert all(weight.is_meta for weight in alone.networks.encoder.blocks[1].parameters())

    encoder, predicted = load(checkpoint, depth=0.5)(FRAMES, [1, 2])
    assert torch.equal(encoder, expected)
    assert torch.equal(predicted, load(checkpoint)(FRAMES, [1, 2])[1])


@pytest.mark.parametrize(("blocks", "norm"), [(3, 0), (6, 1), (9, 2), (8, 3), (12, 3)])
def test_a_tapped_block_of_2_1_has_its_own_norm(shared, tmp_path, blocks, norm):
    content = torch.load(shared / "reference/backbone/tiny_vjepa2_1.pt")
    for name, tensor in content["target_encoder"].items():
        if "norms_block" in name:
            tensor.fill_(int(name.split(".")[-2]) if name.endswith("bias") else 0)
    torch.save(content, tmp_path / "marked.pt")
    encoder, _ = load(tmp_path / "marked.pt", depth=blocks / 12, predictor=False)(FRAMES, [1, 1])
    assert encoder.unique().tolist() == [norm]


def int8_case(seed, rows):
    """Tokens and weights of very different sizes, and the most that rounding both can add."""
    generator = torch.Generator().manual_seed(seed)
    x, weight = (torch.randn(n, 64, generator=generator) for n in (rows, 24))
    x, weight = (
        t * 10 ** torch.randn(len(t), 1, generator=generator).clamp(-2, 2) for t in (x, weight)
    )
    x[0] = x[0].abs().max() * weight[0].sign()
    x_step, w_step = x.abs().amax(1, keepdim=True) / 254, weight.abs().amax(1) / 126
    bound = x_step * weight.abs().sum(1) + x.abs().sum(1, keepdim=True) * w_step
    return x, weight, torch.randn(24, generator=generator), bound + 64 * x_step * w_step + 1e-5


@given(st.integers(0, 999), st.integers(1, 40))
def test_an_int8_product_is_within_its_rounding(seed, rows):
    x, weight, bias, bound = int8_case(seed, rows)
    errors = Int8Projection(weight, bias, torch.float32)(x) - F.linear(x, weight, bias)
    assert (errors.abs() <= bound).all()
    assert (errors / bound).abs().mean() < 0.15


@pytest.mark.parametrize("rows", [3, 40])
def test_a_gpus_int8_product_is_the_cpus(gpu, rows):
    x, weight, bias, bound = int8_case(0, rows)
    layer = Int8Projection(weight.to(gpu.device), bias.to(gpu.device), torch.float32)
    expected = Int8Projection(weight, bias, torch.float32)(x)
    assert ((layer(x.to(gpu.device)).cpu() - expected).abs() <= bound / 20).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_int8_tokens_are_near_float_ones_and_depend_on_no_other_clip(checkpoint, precision):
    backbone = load(checkpoint, products="int8", precision=precision)
    for ours, exact in zip(backbone(FRAMES, [1, 1]), load(checkpoint)(FRAMES, [1, 1]), strict=True):
        assert 0.002 < distance(ours, exact) < 0.05
    other = np.stack([FRAMES[0], 255 * (FRAMES[1] > 99).astype(np.uint8)])
    assert torch.equal(backbone(other, [1, 1])[0][0], backbone(FRAMES, [1, 1])[0][0])


def test_auto_takes_int8_only_where_it_was_measured(gpu, monkeypatch):
    auto, cpu = BackboneSettings(products="auto"), torch.device("cpu")
    assert resolve_products(auto, gpu.device) == "float"
    for features, expected in (("avx2", "int8"), ("avx2 amx_bf16", "float"), ("neon", "float")):
        found = dict.fromkeys(features.split(), True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", found.copy)
        assert resolve_products(auto, cpu) == expected
    with pytest.raises(TapJepaError, match="need an x86 CPU"):
        resolve_products(BackboneSettings(products="int8"), cpu)


def test_cheap_tokens_train_export_and_predict(learner, tmp_path):
    shutil.rmtree(learner.work)
    cli(*learner.extract(*CHEAP), "--recipe=fast")
    cli(*learner.train())
    learner.verify()
    assert learner.top1("--split=test") == [100]
    tested = {name.split("/")[1] for name in learner.scores() if name.endswith("test.npy")}
    assert tested == {"epoch6.test.npy"}

    dataset = tapjepa.TokenDataset(learner.work, "test")
    assert dataset[0]["tokens"].shape == (8, 32)
    assert dataset.encoder_tokens == 8
    assert tapjepa.open_tokens(learner.work, "test").read(dataset.ids[0]).predictor.shape == (0, 32)
    with pytest.raises(TapJepaError, match=r"needs tokens with backbone\.predictor=true"):
        cli(*learner.train("probe.tokens=predictor"), "--run=none")

    cli("export", "--work", learner.work, "--out", tmp_path / "model", "--average")
    model = tapjepa.load_model(tmp_path / "model", device="cpu")
    assert model.description.endswith("with int8 products")
    starts = [float(name.partition("@")[2]) for name in dataset.ids]
    guessed = [one.action[0].name for one in model.predict(learner.video("test0"), starts)]
    assert guessed == [dataset.class_names["action"][n] for n in dataset.labels["action"]]


def test_a_model_of_float_tokens_is_served_in_int8(learnt, capsys):
    line = ["predict", learnt.video("test0"), "--at=2.875", "--work", learnt.work, "--device=cpu"]
    (exact,), (ours,) = printed_json(*line), printed_json(*line, "--products=int8")
    assert capsys.readouterr().err.count("int8") == 1
    assert ours["action"][0]["name"] == exact["action"][0]["name"]
    assert 0 < abs(ours["action"][0]["probability"] - exact["action"][0]["probability"]) < 0.05


def test_compacting_to_one_bit_without_the_predictor_gives_what_extraction_does(toy, tmp_path):
    direct, derived = (replace(toy, work=tmp_path / name) for name in ("direct", "derived"))
    smaller = ["backbone.predictor=false", "cache.bits=1"]
    cli(*direct.extract(*smaller))
    cli("compact", "--work", toy.work, "--out", derived.work, *sets(*smaller))
    ours, theirs = (
        tapjepa.open_tokens(t.work, "test").read("P04_101_3") for t in (derived, direct)
    )
    assert ours.predictor.shape == (0, 32)
    assert np.isclose(ours.encoder, theirs.encoder, atol=0.05).mean() > 0.97
    for setting, cause in (("backbone.predictor=true", "none of"), ("cache.bits=2", "bits=1")):
        with pytest.raises(TapJepaError, match=cause):
            cli("compact", "--work", direct.work, "--out", tmp_path / "more", *sets(setting))


def test_replicas_that_share_their_attention_learn_what_each_would_alone(toy, monkeypatch):
    settings = ["probe.blocks=1", "probe.replicas=3", "train.learning_rate=1e-3,3e-3,1e-2"]
    settings += ["train.token_dropout=0.25", "probe.action_head=composed"]
    monkeypatch.setattr("tapjepa.probe.models.build_and_run.CPU_TOKENS", 24)
    cli(*toy.train(*settings), "--run=together")
    monkeypatch.setattr(ProbeShape, "shares_attention", False)
    cli(*toy.train(*settings), "--run=apart")
    assert_same_up_to_rounding(toy.work / "runs/together", toy.work / "runs/apart")


def test_a_replica_that_blows_up_spoils_none_that_shares_its_attention(toy):
    cli(*toy.train("probe.blocks=1", "train.learning_rate=3e-3,1e12"), "--run=pair")
    cli(*toy.train("probe.blocks=1", "probe.replicas=1"), "--run=single")
    assert json.loads((toy.work / "runs/pair/replica1/outcome.json").read_text())["diverged"]
    assert_same_up_to_rounding(toy.work / "runs/pair", toy.work / "runs/single")


def test_the_plan_of_fast_on_ek100(shared, tmp_path):
    line = ["check", "--annotations", shared / "data/annotations", "--work", tmp_path]
    plan = printed(*line, "--recipe=fast", "--cores=16", "--disk-gbps=0.5")
    # Of the 166,614 clips that have a frame, a few are the same clip for two rows.
    assert re.search("Needed: 147GB in 166,[56].. files", plan)
    # 32 blocks of 4,096 tokens: 2 x 4,096 x (38.3 million weights + 2 x 4,096 x 1,664) a block.
    assert "extraction 2.27 EFLOP" in plan
    assert "limited by decoding (the backbone 1.6 hours, decoding 2.2 hours" in plan
    # 8 epochs of 76,885 actions and the test split once, at 882 kB each.
    assert "training reads 554GB" in plan
    assert "Training takes 0.308 hours, limited by reading" in plan
    assert float(re.search(r"Disk for each run: ([\d.]+)GB", plan)[1]) < 5
    faster = printed(*line, "--recipe=fast", "--cores=64", "--disk-gbps=100")
    assert "limited by the backbone" in faster
    assert "limited by the probes" in faster
    # Each of 4 folds trains on about 3/4 of the actions for 8 epochs, and scores the rest once.
    folds = printed(*line, "--recipe=fast", "--set=train.folds=4")
    terabytes = float(re.search(r"training reads ([\d.]+)TB", folds)[1])
    assert terabytes == pytest.approx(76_885 * (3 * 8 + 1) * 882e3 / 1e12, rel=0.2)
