import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tapjepa.core.data.labels import Classes
from tapjepa.core.data.moments import UNKNOWN
from tapjepa.core.data.windows import EVALUATION, ClipId
from tapjepa.core.recipe import ProbeSettings, Recipe
from tapjepa.core.scoring.objectives import (
    FocalLoss,
    focal_log_probability,
    focal_logit,
    objective_for,
)
from tapjepa.core.store.layout import Layout
from tapjepa.probe.models.attentive import AttentiveProbe
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.schedule import rate_factor, tokens_to_keep
from tapjepa.probe.training.step import Stepper

FIELDS = ("verb", "noun", "action")
CLASSES = Classes(
    {"verb": np.array([6, 2]), "noun": np.array([1, 3, 4]), "action": np.array([1, 5, 2])},
    [(0, 0), (0, 2), (1, 1)],
)
focal_loss = FocalLoss(CLASSES).loss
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
    probe = AttentiveProbe(ProbeSettings(heads=4), 64, (7, 11, 19))
    probe.load_state_dict(renamed(torch.load(folder / "tiny_probe.pt")["classifiers"][0]))
    logits = probe(expected["tokens"], recompute)
    columns = torch.stack([expected[f"label.{f}"] for f in FIELDS], 1) + torch.tensor([0, 7, 18])
    (loss := focal_loss(logits, columns).sum()).backward()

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
    torch.testing.assert_close(focal_loss(logits, columns).sum(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("probability", [1e-5, 0.01, 0.3, 0.9])
def test_a_score_implies_the_probability_at_which_it_minimises_the_loss(probability):
    p = np.linspace(1e-4, 1 - 1e-4, 400_001)
    loss = -probability * 0.25 * (1 - p) ** 2 * np.log(p)
    loss -= (1 - probability) * 0.75 * p**2 * np.log(1 - p)
    best = p[[loss.argmin()]].astype(np.float32)
    assert np.exp(focal_log_probability(best)) == pytest.approx(probability, rel=0.01)
    assert 1 / (1 + np.exp(-focal_logit(np.float32([probability])))) == pytest.approx(
        best, rel=0.01
    )


def test_the_rate_warms_up_and_decays_to_zero():
    factors = [rate_factor(step, 100, 0.04) for step in range(101)]
    assert factors[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert factors[52::48] == pytest.approx([0.5, 0])


@pytest.mark.parametrize("loss", ["cross_entropy", "balanced_softmax"])
def test_the_softmax_losses_are_torchs_and_their_scores_are_its_probabilities(loss):
    logits = 3 * torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([[0, 2, 1], [1, 0, 2], [1, 1, 0], [0, 0, 0]])
    priors = [[7 / 10, 3 / 10], [2 / 11, 4 / 11, 5 / 11], [2 / 11, 6 / 11, 3 / 11]]
    objective, expected = objective_for(loss, CLASSES), 0
    for index, (field, some) in enumerate(zip(FIELDS, logits.split([2, 3, 3], 1), strict=True)):
        shifted = some + torch.tensor(priors[index]).log() * (loss == "balanced_softmax")
        expected += F.cross_entropy(shifted, labels[:, index], reduction="sum")
        ours = objective.probabilities(field, some.numpy())
        np.testing.assert_allclose(ours, shifted.softmax(1), rtol=1e-5)
    offset = torch.from_numpy(objective.offset())
    torch.testing.assert_close(
        objective.loss(logits + offset, labels + torch.tensor([0, 2, 5])).sum(), expected
    )


def runner_for(*sets):
    recipe = Recipe().with_sets(["clip.frames=4", "clip.resolution=64", "probe.heads=2", *sets])
    return ProbeRunner(ProbeShape(recipe, Layout.of(recipe, 32), CLASSES), torch.device("cpu"))


@pytest.mark.parametrize("head", ["own", "composed"])
def test_a_new_probe_starts_at_the_priors(head):
    runner = runner_for(f"probe.action_head={head}")
    probe = runner.new_probe(0)
    for classifier in probe.classifiers:
        classifier.weight.detach().zero_()
    logits = runner.logits(probe, torch.randn(1, 48, 32)).detach()
    implied = np.exp(focal_log_probability(logits.sigmoid().numpy()[0]))
    np.testing.assert_allclose(
        implied, [7 / 10, 3 / 10, *np.array([2, 4, 5, 2, 6, 3]) / 11], atol=0.005
    )


def test_token_dropout_keeps_other_tokens_for_each_clip_and_epoch_in_any_company():
    shape = runner_for("train.token_dropout=0.75").shape
    clips = [ClipId(EVALUATION, row, f"a{row}", "v", 0) for row in range(2)]
    kept = np.concatenate([tokens_to_keep(shape, clips, epoch) for epoch in (1, 2)])
    chosen = {frozenset(tokens) for tokens in kept.tolist()}
    assert [len(tokens & set(range(48))) for tokens in chosen] == [12] * 4
    assert tokens_to_keep(shape, clips[1:], 2).tolist() == kept[3:].tolist()


def test_recognition_adds_a_quarter_of_its_cross_entropy_where_something_is_under_way():
    stepper = Stepper(runner_for("history.enabled=true"), replicas=1, batch_clips=2)
    logits = torch.randn(2, 8 + 5, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[0, 2, 5, 1, 2], [1, 3, 7, UNKNOWN, UNKNOWN]])
    recognition = -logits[0, 8:10].log_softmax(0)[1] - logits[0, 10:].log_softmax(0)[2]
    expected = focal_loss(logits[:, :8], targets[:, :3]).sum() + recognition / 4
    torch.testing.assert_close(stepper.loss_of(logits, targets), expected)


def test_a_composed_action_adds_its_verbs_and_its_nouns_logits():
    own, composed = runner_for(), runner_for("probe.action_head=composed")
    probe, tokens = own.new_probe(0), torch.randn(2, 48, 32)
    plain = own.logits(probe, tokens)
    expected = plain[:, 5:] + plain[:, [0, 0, 1]] + plain[:, [2, 4, 3]]
    torch.testing.assert_close(
        composed.logits(probe, tokens), torch.cat([plain[:, :5], expected], 1)
    )


@pytest.mark.parametrize(
    "sets",
    [
        [],
        ["probe.blocks=1"],
        ["probe.width=16", "history.enabled=true"],
        ["probe.blocks=1", "probe.width=16"],
    ],
)
def test_parameters_and_flops_are_those_that_torch_counts(sets):
    runner = runner_for("clip.frames=32", *sets)
    probe, shape = runner.new_probe(0), runner.shape
    assert shape.parameters == sum(parameter.numel() for parameter in probe.parameters())
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        logits = probe(torch.randn(8, 272, 32))
        forward = counter.get_total_flops()
        logits.sum().backward()
    assert 8 * shape.forward_flops(272) == pytest.approx(forward, rel=0.01)
    assert 8 * shape.training_flops == pytest.approx(counter.get_total_flops(), rel=0.01)
