"""Tiled attention and its gradients, against torch's attention in fp64."""

from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tapjepa.core.nn import block

SEEDS, HEADS, QUERIES, KEYS = (st.integers(1, most) for most in (999, 5, 40, 30))
SMALL_TILES = {"TILE_QUERIES": 16, "TILE_SCORES": 200}


def random_inputs(seed, shape, queries, keys):
    """q, k, v and the output's gradient, all exact in bf16."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(*shape, count, 16, generator=generator).bfloat16()
        for count in (queries, keys, keys, queries)
    ]


def output_and_gradients(function, dtype, *tensors):
    *inputs, d_out = (tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors)
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]


def sizes_of_terms(q, k, v, d_out):
    """The output and the three gradients, had every term been added with a positive sign.

    Rounding errors are in proportion to these, not to the results. With few keys, a score's
    gradient is a difference of two nearly equal numbers, and with one key it is exactly zero.
    """
    q, k, v, d_out = (tensor.double() for tensor in (q, k, v, d_out))
    scale = q.shape[-1] ** -0.5
    weights = (q @ k.mT * scale).softmax(-1)
    d_weights = d_out.abs() @ v.abs().mT
    d_scores = scale * weights * (d_weights + (weights * d_weights).sum(-1, keepdim=True))
    return weights @ v.abs(), d_scores @ k.abs(), d_scores.mT @ q.abs(), weights.mT @ d_out.abs()


def assert_within_rounding(function, dtype, inputs, roundings):
    ours = output_and_gradients(function, dtype, *inputs)
    exact = output_and_gradients(F.scaled_dot_product_attention, torch.float64, *inputs)
    bound = roundings * torch.finfo(dtype).eps / 2
    for result, expected, size in zip(ours, exact, sizes_of_terms(*inputs), strict=True):
        assert ((result - expected).abs() <= bound * size).all()


@given(SEEDS, HEADS, QUERIES, KEYS)
@example(1, 5, 40, 30)
@example(1, 1, 1, 1)
def test_every_tile_is_exact_in_fp32(seed, heads, queries, keys):
    inputs = random_inputs(seed, [heads], queries, keys)
    with mock.patch.multiple(block, **SMALL_TILES):
        assert_within_rounding(block._TiledAttention.apply, torch.float32, inputs, 64)


@given(SEEDS, HEADS, QUERIES, KEYS)
@example(1, 5, 40, 30)
@example(1, 1, 1, 2)
def test_bf16_without_amx_is_off_by_rounding_alone(seed, heads, queries, keys):
    inputs = random_inputs(seed, [2, heads], queries, keys)
    with (
        mock.patch.multiple(block, **SMALL_TILES),
        mock.patch.object(torch.cpu, "get_capabilities", dict),
    ):
        # A score of up to 4 is rounded before it is exponentiated, and four roundings follow.
        assert_within_rounding(block.attend, torch.bfloat16, inputs, 8)
