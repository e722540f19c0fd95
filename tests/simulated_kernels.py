"""The simulated GPU's tensors, and the operations on them, which the CPU computes.

Python sees `cuda:N`. torch's C++ sees `cpu:N`, which no ordinary tensor has, so that autograd
works without a driver.
"""

import functools
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_streams import Timeline

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)

PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_HOST_SCALARS = {aten.fill_, aten.masked_fill_, aten.index_fill_, aten.div_, aten.lerp_}


class GpuTensor(torch.Tensor):
    """A tensor on the simulated GPU numbered `card`. Its values are those of `backing`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    def __new__(cls, backing, card):
        tensor = cls._make_wrapper_subclass(
            cls,
            backing.shape,
            strides=backing.stride(),
            storage_offset=backing.storage_offset(),
            dtype=backing.dtype,
            device=disguise(card),
        )
        tensor.backing, tensor.card = backing, card
        return tensor

    @property
    def device(self):
        return torch.device("cuda", self.card)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if Kernels.active is None:
            raise RuntimeError(f"{op} was given a tensor of a simulated GPU that has been closed.")
        return Kernels.active.run(op, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({self.backing})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def get_device(self):
        return self.card

    def untyped_storage(self):
        return self.backing.untyped_storage()

    def data_ptr(self):
        return self.backing.data_ptr()

    def record_stream(self, stream):
        stream.timeline.allocation(self.untyped_storage()).recorded.add(stream)


class DeviceGenerator(torch.Generator):
    """The card's own random numbers, which differ from the CPU's for the same seed."""

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0x5EED)


class Kernels:
    """Runs torch's operations by the rules of these cards. `active` is the one in use."""

    active = None

    def __init__(self, *cards):
        self.cards, self.timeline = cards, Timeline(len(cards))
        self.generators = tuple(DeviceGenerator().manual_seed(0) for _ in cards)

    @property
    def card(self):
        """The current card, which during an operation is that of its tensors."""
        return self.cards[self.timeline.index()]

    def run(self, op, args, kwargs):
        """The result of any operation, whether or not it concerns the GPU."""
        tensors = _tensors((args, kwargs))
        from_gpu = any(isinstance(tensor, GpuTensor) for tensor in tensors)
        to_gpu = is_disguise(kwargs["device"]) if kwargs.get("device") else from_gpu
        if not (from_gpu or to_gpu):
            if not op.is_view:
                self.timeline.require_landed(op, tensors)
            return op(*args, **kwargs)
        with self.timeline.lock, self.timeline.on_device(_only_card(op, tensors, kwargs)):
            if op is aten._to_copy.default and from_gpu != to_gpu:
                return self._move(args[0], to_gpu, kwargs)
            if op is aten.copy_.default and not all(isinstance(t, GpuTensor) for t in tensors):
                return self._copy_across(*args, **kwargs)
            if not to_gpu:
                return op(*tree_map_only(GpuTensor, _blank_on_host, args), **kwargs)
            if not op._schema.name.endswith("_like"):
                self._require_legal(op, args, kwargs, tensors)
            return self._launch(op, args, kwargs, tensors)

    def compute(self, op, args, kwargs):
        """The result of an operation on backing tensors."""
        if kwargs.get("device"):
            kwargs = kwargs | {"device": "cpu"}
        if op.overloadpacket in PRODUCTS and args[0].dtype.itemsize == 2 and "out" not in kwargs:
            # A card sums in fp32, and many CPUs are slow in half precision.
            return op(*(tensor.float() for tensor in args), **kwargs).to(args[0].dtype)
        if torch.Tag.nondeterministic_seeded in op.tags:
            with self._own_random_numbers():
                return op(*args, **kwargs)
        return op(*args, **kwargs)

    def transfer(self, target, source):
        """Copy values between a backing tensor and a host tensor, in either direction."""
        target.copy_(source)

    def _on_card(self, backing):
        return GpuTensor(backing, self.timeline.index())

    def _launch(self, op, args, kwargs, tensors):
        given = {id(t.backing): t for t in tensors if isinstance(t, GpuTensor)}
        result = self.compute(op, *tree_map_only(GpuTensor, lambda t: t.backing, (args, kwargs)))
        if torch.Tag.inplace_view in op.tags:
            with no_dispatch():
                return return_and_correct_aliasing(op, args, kwargs, args[0])
        if op.is_view:
            # A view is an inference tensor exactly if its base is.
            with torch.inference_mode(False) if _leaves_inference(args[0]) else nullcontext():
                return tree_map_only(torch.Tensor, self._on_card, result)
        read = [tensor.untyped_storage() for tensor in given.values()]
        written = _written(op, args, kwargs) + _tensors(result)
        self.timeline.launch(op, read, [tensor.untyped_storage() for tensor in written])
        if _reads_values(op, args, kwargs):
            self.timeline.wait(str(op), self.timeline.current.after)
        return tree_map_only(
            torch.Tensor, lambda t: given[id(t)] if id(t) in given else self._on_card(t), result
        )

    def _require_legal(self, op, args, kwargs, tensors):
        on_host = [tensor for tensor in tensors if not isinstance(tensor, GpuTensor)]
        if op.overloadpacket in INDEXING and isinstance(args[0], GpuTensor):
            indices = [index for index in _tensors(args[1]) if not isinstance(index, GpuTensor)]
            if indices:
                self.timeline.wait(f"{op} with indices on the host", self.timeline.current.after)
            on_host = [t for t in _tensors(args[2:]) if t.ndim and not isinstance(t, GpuTensor)]
        elif _takes_host_scalars(op):
            written = {id(tensor) for tensor in _written(op, args, kwargs)}
            on_host = [tensor for tensor in on_host if tensor.ndim or id(tensor) in written]
        if on_host:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} got cuda and cpu."
            )
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        multiplies = op.overloadpacket in PRODUCTS or op.overloadpacket is ATTENTION
        if multiplies and args[0].dtype == torch.bfloat16 and not self.card.has_bf16:
            raise RuntimeError(f"The {self.card.name} does not multiply in bf16, as {op} asks.")
        if op.overloadpacket is aten._int_mm:
            _require_int8_product(*args, self.card)

    def _move(self, source, to_gpu, options):
        non_blocking = options.get("non_blocking", False)
        layout = {key: options[key] for key in ("dtype", "memory_format") if key in options}
        if to_gpu:
            blank = self.compute(aten.empty_like.default, (source,), layout | {"device": "cpu"})
            return self._copy_across(self._on_card(blank), source, non_blocking)
        target = torch.empty_like(source.backing, device=options["device"], **layout)
        if target.is_meta:
            return target
        return self._copy_across(pin(target) if non_blocking else target, source, non_blocking)

    def _copy_across(self, target, source, non_blocking=False):
        timeline, upload = self.timeline, isinstance(target, GpuTensor)
        host, name = (source, "a copy to the GPU") if upload else (target, "a copy to the host")
        timeline.require_landed(name, [host])
        if upload:
            timeline.launch(name, [], [target.untyped_storage()])
            self.transfer(target.backing, source)
        else:
            timeline.launch(name, [source.untyped_storage()], [])
            self.transfer(target, source.backing)
        if not non_blocking:
            timeline.wait(name, timeline.current.after)
        elif is_pinned(host):
            (timeline.begin_upload if upload else timeline.begin_download)(host)
        elif upload:
            # CUDA may hold the host up here, but promises nothing about earlier work.
            timeline.block(f"{name} from memory that is not pinned")
        else:
            timeline.wait(name, timeline.current.after)
        return target

    @contextmanager
    def _own_random_numbers(self):
        on_host, generator = torch.get_rng_state(), self.generators[self.timeline.index()]
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(on_host)


def disguise(card):
    """The device that torch's C++ sees for the card of this number."""
    return torch.device("cpu", card)


def is_disguise(device):
    """Whether this is what `disguise` gives for some card."""
    return isinstance(device, torch.device) and device.type == "cpu" and device.index is not None


def pin(tensor):
    """The same host tensor, counted from now on as page-locked."""
    tensor.untyped_storage().page_locked = True
    return tensor


def is_pinned(tensor):
    """Whether `pin` was called on this tensor or on another view of its memory."""
    return hasattr(tensor.untyped_storage(), "page_locked")


def _only_card(op, tensors, kwargs):
    """The number of the card on which an operation runs, whichever card is current."""
    target = {kwargs["device"].index} if is_disguise(kwargs.get("device")) else set()
    if target and op._schema.name.endswith("_like"):
        return target.pop()
    cards = target | {tensor.card for tensor in tensors if isinstance(tensor, GpuTensor)}
    if len(cards) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {cards}.")
    return cards.pop()


def _require_int8_product(a, b, card):
    """The checks of torch's `_int_mm_out_cuda`, and then those of cuBLASLt."""
    if a.ndim != 2 or b.ndim != 2:
        raise RuntimeError(f"Expected operands of dimension 2 but got {a.ndim} and {b.ndim}")
    if len(a) <= 16:
        raise RuntimeError(f"self.size(0) needs to be greater than 16, but got {len(a)}")
    for name, size in (("self", a.shape[1]), ("mat2", b.shape[1])):
        if size == 0 or size % 8:
            raise RuntimeError(
                f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}"
            )
    if {a.dtype, b.dtype} != {torch.int8}:
        raise RuntimeError(f"expected scalar type Char but found {a.dtype} and {b.dtype}")
    # Other layouts work for some shapes, cards and releases of CUDA. Only this one works on all.
    is_contiguous_along_k = a.stride(1) == b.stride(0) == 1
    steps = (a.stride(0), b.stride(1), a.storage_offset(), b.storage_offset())
    is_aligned = all(step % 4 == 0 for step in steps)
    if not (is_contiguous_along_k and is_aligned and card.capability >= (7, 0)):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling cublasLtMatmul")


def _leaves_inference(base):
    return torch.is_inference_mode_enabled() and not base.is_inference()


def _blank_on_host(tensor):
    return torch.empty_like(tensor.backing, device="cpu")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written(op, args, kwargs):
    return _tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in _outputs(op)])


@functools.cache
def _outputs(op):
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def _takes_host_scalars(op):
    """CUDA lets element-wise kernels take a CPU tensor that has no dimensions."""
    is_optimiser = op._schema.name.startswith(("aten::_foreach", "aten::_fused"))
    return torch.Tag.pointwise in op.tags or op.overloadpacket in TAKE_HOST_SCALARS or is_optimiser


def _reads_values(op, args, kwargs):
    """Whether the host needs values from the device, for the result or for its shape."""
    if op.overloadpacket in INDEXING:
        masks = [i for i in _tensors(args[1]) if isinstance(i, GpuTensor) and i.dtype == torch.bool]
        fills = op.overloadpacket is not aten.index and not isinstance(args[2], GpuTensor)
        return bool(masks) and not fills
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
