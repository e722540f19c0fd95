import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tapjepa.core.nn.attention import attend


@given(st.integers(0, 999), st.integers(1, 3), st.integers(8, 600), st.integers(8, 90))
def test_bf16_attention_and_its_gradients_are_near_torchs_fp32(seed, heads, queries, keys):
    generator = torch.Generator().manual_seed(seed)
    q, k, v, weights = (
        torch.randn(2, heads, count, 16, generator=generator).bfloat16()
        for count in (queries, keys, keys, queries)
    )
    results = []
    for function, dtype in (
        (attend, torch.bfloat16),
        (F.scaled_dot_product_attention, torch.float32),
    ):
        inputs = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        out = function(*inputs)
        results.append([out, *torch.autograd.grad((out * weights).sum(), inputs)])
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()
