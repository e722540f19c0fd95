import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tapjepa.core.nn.codec import decode, encode, pool
from tapjepa.core.store.layout import Layout, pooling_plan

POOLINGS = st.sampled_from(["space", "time", "even"])


@given(st.sampled_from([4, 8, 16]), st.integers(0, 999), st.floats(1e-3, 1e4))
def test_the_error_is_at_most_half_a_step(bits, seed, size):
    layout, rng = Layout(4, 3, 16, bits, 0, "space"), np.random.default_rng(seed)
    tokens = size * (rng.normal(size=(2, 27, 16)) * rng.uniform(0.1, 9, 16) + rng.normal(size=16))
    back = decode(encode(torch.from_numpy(tokens).float(), layout), layout).numpy()
    for part in (slice(0, 18), slice(18, 27)):
        values, deviation = tokens[:, part], tokens[:, part].std(axis=1, keepdims=True)
        largest = np.abs((values - values.mean(axis=1, keepdims=True)) / deviation).max(-1)
        errors = (np.abs(back[:, part] - values) / deviation).max(-1)
        assert (errors <= 0.5 * largest / (2 ** (bits - 1) - 1) + 2e-5).all()


@given(st.sampled_from([1, 2]), st.booleans(), st.integers(0, 999))
def test_few_bits_keep_the_signs_and_each_tokens_product_with_itself(bits, predictor, seed):
    layout, rng = Layout(4, 3, 64, bits, 0, "space", predictor), np.random.default_rng(seed)
    tokens = rng.normal(size=(18 + 9 * predictor, 64)) * rng.uniform(0.1, 9, 64) + 3
    record = encode(torch.from_numpy(tokens).float()[None], layout)
    assert record.shape[1] == len(tokens) * (8 * bits + 4) + (1 + predictor) * 2 * 64 * 4
    back = decode(record, layout)[0].numpy()
    for part in (slice(0, 18), slice(18, 27))[: 1 + predictor]:
        mean, deviation = tokens[part].mean(0), tokens[part].std(0)
        true, ours = (tokens[part] - mean) / deviation, (back[part] - mean) / deviation
        assert (np.sign(ours) == np.sign(true))[np.abs(true) > 1e-4].all()
        assert (ours * true).sum(1) == pytest.approx((true * true).sum(1), rel=1e-3)
        steps = np.abs(ours) / np.abs(ours).min(1, keepdims=True)
        assert set(steps.round(2).ravel()) == ({1} if bits == 1 else {1, 3})


@pytest.mark.parametrize(("bits", "distortion"), [(1, 0.3634), (2, 0.1188)])
def test_few_bits_lose_what_the_best_even_quantiser_of_a_bell_curve_does(bits, distortion):
    """The distortions are from Max, "Quantizing for minimum distortion" (1960)."""
    layout = Layout(8, 8, 512, bits, 0, "space", predictor=False)
    tokens = torch.randn(1, 256, 512, generator=torch.Generator().manual_seed(0))
    cosine = torch.cosine_similarity(decode(encode(tokens, layout), layout), tokens, dim=-1)
    assert 1 - float(cosine.square().mean()) == pytest.approx(distortion, abs=0.005)


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_constant_tokens_survive(bits):
    layout, tokens = Layout(2, 2, 8, bits, 0, "space"), torch.full((1, 8, 8), 3.0)
    assert torch.equal(decode(encode(tokens, layout), layout), tokens)


@given(st.integers(1, 64), st.integers(2, 64), st.integers(65, 3000), POOLINGS)
def test_pooling_keeps_every_slice_within_its_budget(slices, grid, budget, pooling):
    plan = pooling_plan(slices, grid, budget, pooling)
    assert sum(group.slices for group in plan) == slices + 1
    assert sum(group.side**2 for group in plan) <= budget
    assert plan[-1].slices == 1
    assert plan[-1].side == max(group.side for group in plan)


@pytest.mark.parametrize("pooling", ["space", "time"])
def test_the_latest_slices_keep_more_detail(pooling):
    oldest, *_, latest, predicted = pooling_plan(16, 24, 1280, pooling)
    assert min(latest.side, predicted.side) > oldest.side


def test_pooled_tokens_are_means_of_their_regions():
    layout = Layout(8, 4, 1, 8, 16, "time")
    assert layout.groups == [(2, 2), (1, 2), (1, 2), (1, 2)]
    tokens = torch.randn(1, 80, 1, generator=torch.Generator().manual_seed(0))
    quarters = tokens.view(5, 2, 2, 2, 2).mean((2, 4))
    expected = torch.cat([quarters[:2].mean(0, keepdim=True), quarters[2:]])
    torch.testing.assert_close(pool(tokens, layout).flatten(), expected.flatten())
