"""The peak GPU memory of code at its real sizes, on a simulated card whose tensors have no values.

Everything put on `cuda` inside `peak_bytes` is counted, as torch's `max_memory_allocated` would
count an uncompiled run. CUDA's own context and the gaps between tensors are not. Tensors on the
meta device may be moved to `cuda`, which spares the host from holding real weights. Any number
read from the device is 1, or True.
"""

import weakref

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.simulated_gpu import installed
from tests.simulated_kernels import GpuTensor, Kernels, aten

BLOCK_BYTES = 512
"""torch's allocator rounds every size up to this."""


def peak_bytes(function, card):
    """The most bytes that are on `card` at once while `function` makes its tensors and runs."""
    kernels = _CountingKernels(card)
    with installed(kernels), _CardsAttention(card):
        function()
    return kernels.peak


def has_fused_attention(card, dtype, head_width):
    """Whether torch has a kernel for this case that does not store the scores.

    Its memory-efficient kernel serves the most cases: fp32 and fp16 on any card, and bf16 from
    sm_80. It needs rows of whole 16 bytes, except for fp32 below sm_80.
    """
    if dtype == torch.float64 or (dtype == torch.bfloat16 and not card.has_bf16):
        return False
    any_width = dtype == torch.float32 and not card.has_bf16
    # From sm_80, flash attention pads half-precision heads itself.
    padded = dtype != torch.float32 and card.has_bf16 and head_width <= 256
    return any_width or padded or head_width * dtype.itemsize % 16 == 0


class _CardsAttention(TorchFunctionMode):
    """The CPU's fused kernel keeps what a card's does: the output, and one number a query."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention or not isinstance(args[0], GpuTensor):
            return function(*args, **kwargs)
        q, autocast = args[0], torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if autocast else q.dtype
        if q.ndim == 4 and has_fused_attention(self.card, dtype, q.shape[-1]):
            return aten._scaled_dot_product_flash_attention_for_cpu(
                *(tensor.to(dtype) for tensor in args[:3])
            )[0]
        with sdpa_kernel(SDPBackend.MATH):
            return function(*args, **kwargs)


class _CountingKernels(Kernels):
    def __init__(self, card):
        super().__init__(card)
        self.alive = self.peak = 0

    def compute(self, op, args, kwargs):
        if op is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if op.overloadpacket in (aten._fused_adam_, aten._fused_adamw_):
            return None
        result = op(*args, **kwargs | {"device": "meta"} if kwargs.get("device") else kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._count(tensor.untyped_storage())
        # A fused backward pass sums the queries' gradient in an fp32 workspace.
        is_backward = op.overloadpacket is aten._scaled_dot_product_flash_attention_for_cpu_backward
        self.peak = max(self.peak, self.alive + (4 * args[1].numel() if is_backward else 0))
        return result

    def transfer(self, target, source):
        if not target.is_meta:
            target.fill_(1)

    def _count(self, storage):
        if not hasattr(storage, "counted"):
            storage.counted = size = -(-storage.nbytes() // BLOCK_BYTES) * BLOCK_BYTES
            self.alive += size
            weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.alive -= size
