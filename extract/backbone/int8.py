"""Matrix products in int8, with one scale for each token and one for each output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapjepa.core.nn.block import Block

INPUT_LEVELS = 127
WEIGHT_LEVELS = 63
"""Weights get 7 bits, because AVX2's sums saturate on 8."""
UNSIGNED_ZERO = 128
FEWEST_CUDA_ROWS = 17


class Int8Projection(nn.Module):
    """A frozen linear layer whose product is in int8. Its output is in `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.bias = dtype, bias.to(dtype)
        self.scales = weight.float().abs().amax(1).clamp(min=1e-12) / WEIGHT_LEVELS
        self.codes = (weight / self.scales[:, None]).round_().to(torch.int8)
        if weight.device.type == "cpu":
            self.codes = torch.ops.onednn.qlinear_prepack(self.codes, None)
            self.zero_points = torch.zeros(len(weight), dtype=torch.int64)

    def forward(self, x: Tensor) -> Tensor:
        """Tokens [..., inputs] give [..., outputs]."""
        rows = x.flatten(0, -2)
        largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        scale = largest.float().clamp(min=1e-12) / INPUT_LEVELS
        levels = rows * scale.reciprocal()
        if x.device.type == "cpu":
            out = self._on_cpu(levels, scale)
        else:
            out = self._on_cuda(levels, scale)
        return out.view(*x.shape[:-1], -1)

    def _on_cpu(self, levels: Tensor, scale: Tensor) -> Tensor:
        # oneDNN takes unsigned inputs. The cast truncates, so adding half a level makes it round.
        codes = levels.add_(UNSIGNED_ZERO + 0.5).to(torch.uint8)
        inputs = codes, 1.0, UNSIGNED_ZERO
        weights = self.codes, self.scales, self.zero_points
        output_type = torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            *inputs, *weights, None, 1.0, 0, output_type, "none", [], ""
        )
        return torch.addcmul(self.bias, product, scale.to(output_type), out=product).to(self.dtype)

    def _on_cuda(self, levels: Tensor, scale: Tensor) -> Tensor:
        codes = levels.round_().to(torch.int8)
        if len(codes) < FEWEST_CUDA_ROWS:
            codes = F.pad(codes, (0, 0, 0, FEWEST_CUDA_ROWS - len(codes)))
        product = torch._int_mm(codes, self.codes.T)[: len(levels)]
        return torch.addcmul(self.bias, product * self.scales, scale).to(self.dtype)


def use_int8(block: Block, dtype: torch.dtype) -> None:
    """Replace the four linear layers of a loaded block."""
    for name, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear):
            block.set_submodule(name, Int8Projection(layer.weight.data, layer.bias.data, dtype))
