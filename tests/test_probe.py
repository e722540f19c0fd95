import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tapjepa.core.recipe import FIELDS, ProbeSettings, load_recipe
from tapjepa.core.scoring.objectives import log_probability, logit_of
from tapjepa.core.store.layout import Layout
from tapjepa.probe.loss import focal_loss
from tapjepa.probe.memory import fit_micro_batch
from tapjepa.probe.model import Probe
from tapjepa.probe.schedule import rate_factor

METAS_NAMES = {
    "module.": "",
    "pooler.query_tokens": "query_block.queries",
    "pooler.cross_attention_block.": "query_block.",
    "pooler.": "",
    "xattn.": "",
    **{f"{field}_classifier": f"classifiers.{index}" for index, field in enumerate(FIELDS)},
}


def renamed(tensors):
    for old, new in METAS_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return {name: tensor[0] if tensor.ndim == 3 else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("recompute", [False, True])
def test_logits_loss_and_gradients_match_metas(shared, recompute):
    folder = shared / "reference/probe"
    expected = load_file(folder / "tiny_probe.expected.safetensors")
    probe = Probe(ProbeSettings(heads=4), 64, (7, 11, 19))
    probe.load_state_dict(renamed(torch.load(folder / "tiny_probe.pt")["classifiers"][0]))
    logits = probe(expected["tokens"], recompute)
    columns = torch.stack([expected[f"label.{f}"] for f in FIELDS], 1) + torch.tensor([0, 7, 18])
    (loss := focal_loss(logits, columns)).backward()

    close = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(
        logits, torch.cat([expected[f"logits.{f}"] for f in FIELDS], 1), **close
    )
    torch.testing.assert_close(loss, expected["loss"], **close)
    gradients = renamed({k[5:]: v for k, v in expected.items() if k.startswith("grad.")})
    torch.testing.assert_close({n: p.grad for n, p in probe.named_parameters()}, gradients, **close)


@given(st.integers(0, 999), st.floats(0.1, 30))
def test_the_loss_is_sigmoid_focal_loss(seed, spread):
    logits = spread * torch.randn(4, 9, generator=torch.Generator().manual_seed(seed))
    columns = torch.tensor([[0, 3, 6], [1, 4, 8], [2, 3, 7], [0, 5, 6]])
    true = F.one_hot(columns, 9).sum(1).float()
    right = torch.where(true == 1, logits.sigmoid(), 1 - logits.sigmoid())
    entropy = F.binary_cross_entropy_with_logits(logits, true, reduction="none")
    expected = ((0.75 - 0.5 * true) * (1 - right) ** 2 * entropy).sum()
    torch.testing.assert_close(focal_loss(logits, columns), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("probability", [1e-5, 0.01, 0.3, 0.9])
def test_a_score_implies_the_probability_at_which_it_minimises_the_loss(probability):
    p = np.linspace(1e-4, 1 - 1e-4, 400_001)
    loss = -probability * 0.25 * (1 - p) ** 2 * np.log(p)
    loss -= (1 - probability) * 0.75 * p**2 * np.log(1 - p)
    best = p[[loss.argmin()]].astype(np.float32)
    assert np.exp(log_probability(best)) == pytest.approx(probability, rel=0.01)
    assert 1 / (1 + np.exp(-logit_of(np.float32([probability])))) == pytest.approx(best, rel=0.01)


def test_the_rate_warms_up_and_decays_to_zero():
    factors = [rate_factor(step, 100, 0.04) for step in range(101)]
    assert factors[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert factors[52::48] == pytest.approx([0.5, 0])


@pytest.mark.parametrize(("name", "gigabytes"), [("full", 80), ("compact", 24)])
def test_eight_replicas_are_planned_to_fit_without_recomputing(name, gigabytes):
    recipe = load_recipe(name)
    layout = Layout.of(recipe, 1664)
    with torch.device("meta"):
        probe = Probe(recipe.probe, 1664, (97, 300, 3806))
    micro = fit_micro_batch(probe, 8, layout, layout.tokens, 128, gigabytes * 10**9)
    assert micro.clips > 1
    assert not micro.recompute
