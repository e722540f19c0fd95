"""A simulated GPU, on which code for CUDA runs with real values and is held to CUDA's rules.

It raises on mixed devices and on races between the host and streams, and records whatever would
block the host. A machine may have several cards; as in CUDA, each thread has its own current card,
which starts as the first.

It is stricter than a card in these ways: `set_sync_debug_mode` also objects to events and to copies
from unpinned memory, a card without bf16 refuses bf16 products rather than emulating them, int8
products take only the layout that every card accepts, and nothing is copied from card to card.
It has no real kernels, compiler, NCCL, timing events, `torch.Generator("cuda")` or limit on memory,
and child processes do not see it.
"""

import importlib
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from tests.simulated_kernels import CUDA, GpuTensor, Kernels, disguise, is_disguise, is_pinned, pin
from tests.simulated_streams import Event


class Card(NamedTuple):
    """A model of GPU. `memory_bytes` is what torch can use, a little under the nominal size."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int

    @property
    def has_bf16(self):
        return self.capability >= (8, 0)


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 79 << 30)
T4 = Card("Tesla T4", (7, 5), 29 << 29)

FP32_UNDER_AUTOCAST = {
    *("softmax", "log_softmax", "layer_norm", "group_norm", "softplus", "logsumexp", "norm"),
    *("sum", "prod", "cumsum", "exp", "expm1", "log", "log1p", "pow", "__pow__", "rsqrt"),
}
"""Functions that CUDA's autocast runs in fp32, and the CPU's does not."""


class Gpu(NamedTuple):
    """The card of a test. `waits` names what has blocked the host; a real card leaves it empty."""

    card: Card
    simulated: bool
    waits: list[str]
    device: torch.device = CUDA

    @property
    def has_bf16(self):
        return self.card.has_bf16


@contextmanager
def simulated_gpu(card=H100, *others):
    """Make these cards this process's GPUs, in this thread and in those that it starts."""
    with installed(Kernels(card, *others)) as gpu:
        yield gpu


@contextmanager
def installed(kernels):
    """Send everything that concerns CUDA to these kernels."""
    # Optimisers import this, and it would keep for good what it found in torch.cuda.
    importlib.import_module("torch._dynamo")
    timeline = kernels.timeline
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Kernels, "active", kernels))
        for owner, replacements in _replacements(kernels).items():
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_dtype("cuda", torch.float16)
        with _Functions(), _Operations():
            yield Gpu(kernels.cards[0], True, timeline.waits)
        timeline.finish(timeline.everything())


class _Operations(TorchDispatchMode):
    """Sees every kernel, also those that make a tensor from nothing."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if Kernels.active is None:
            return op(*args, **kwargs or {})
        # Inference mode skips the step that takes `to`, `item` and `linear` apart into kernels.
        if torch.is_inference_mode_enabled():
            with self:
                if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        return Kernels.active.run(op, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Sees every call before C++ does, and takes out what would need a driver."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if Kernels.active is None or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if function is torch.Tensor.is_pinned:
            return is_pinned(args[0])
        if function is torch.Tensor.pin_memory:
            return args[0] if is_pinned(args[0]) else pin(args[0].clone())
        if function is torch.Tensor.cuda:
            card = Kernels.active.timeline.index(args[1] if args[1:] else kwargs.get("device"))
            return args[0].to(disguise(card), non_blocking=kwargs.get("non_blocking", False))
        if function is torch.Tensor.to:
            args = tuple(map(_disguised, args))
        if "device" in kwargs:
            kwargs["device"] = _disguised(kwargs["device"])
        if getattr(function, "__name__", "") in FP32_UNDER_AUTOCAST and _is_autocast_half(args):
            args = (args[0].float(), *args[1:])
        pinned = kwargs.pop("pin_memory", False)
        result = _call(function, args, kwargs)
        return pin(result) if pinned else result


def _call(function, args, kwargs):
    """Tensors made from Python's values start on the host, as they do with a real card."""
    if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
        args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
    if function is torch.Tensor.new_tensor and isinstance(args[0], GpuTensor):
        like = {"dtype": args[0].dtype, "device": disguise(args[0].card)}
        function, args, kwargs = torch.tensor, args[1:], like | kwargs
    from_values = function in (torch.tensor, torch.as_tensor, torch.asarray)
    if from_values and is_disguise(kwargs.get("device")) and not isinstance(args[0], GpuTensor):
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return tensor.requires_grad_() if requires_grad else tensor
    return function(*args, **kwargs)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _disguised(device):
    return disguise(Kernels.active.timeline.index(device)) if _is_cuda(device) else device


def _is_autocast_half(args):
    is_half = (
        args and isinstance(args[0], GpuTensor) and args[0].dtype in (torch.half, torch.bfloat16)
    )
    return is_half and torch.is_autocast_enabled("cuda")


def _replacements(kernels):
    """For each of torch's modules and classes, the attributes that stand in for its own."""
    autocast_state = (
        *("is_autocast_enabled", "set_autocast_enabled"),
        *("get_autocast_dtype", "set_autocast_dtype"),
    )
    return {
        torch: {name: _with_cpu_for_cuda(getattr(torch, name)) for name in autocast_state}
        | {"compile": lambda function, **_: function, "load": _loading_to_gpu(torch.load)},
        torch.cuda: _card_functions(kernels.cards, kernels.timeline)
        | _stream_functions(kernels.timeline)
        | _random_functions(kernels.generators, kernels.timeline),
        torch.accelerator: {
            "current_accelerator": lambda **_: torch.device("cuda"),
            "current_stream": kernels.timeline.current_stream,
        },
        torch.autograd: {
            "_engine_run_backward": _seeing_functions(torch.autograd._engine_run_backward)
        },
        # `parameter.data = ...`, which `Module.to` does by default, cannot change a tensor's class.
        torch.__future__: {"_overwrite_module_params_on_conversion": True},
        threading.Thread: {"start": _starting_with_gpu(threading.Thread.start)},
    }


def _card_functions(cards, timeline):
    def card(device=None):
        return cards[timeline.index(device)]

    def properties(device=None):
        name, (major, minor), memory_bytes = card(device)
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=memory_bytes)

    def is_bf16_supported(including_emulation=True):
        return including_emulation or card().has_bf16

    answers = {
        "is_available": True,
        "device_count": len(cards),
        "empty_cache": None,
        "get_arch_list": ["sm_{}{}".format(*each.capability) for each in cards],
        "is_current_stream_capturing": False,
    }
    functions = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    return functions | {
        "current_device": timeline.index,
        "set_device": timeline.set_device,
        "device": timeline.on_device,
        "get_device_name": lambda device=None: card(device).name,
        "get_device_capability": lambda device=None: card(device).capability,
        "get_device_properties": properties,
        "mem_get_info": lambda device=None: (card(device).memory_bytes,) * 2,
        "is_bf16_supported": is_bf16_supported,
        "_initialized": True,
    }


def _stream_functions(timeline):
    class CardEvent(Event):
        """A class, so that a module first imported on the card can name it in an annotation."""

        def __init__(self, *_, **__):
            super().__init__(timeline)

    def set_sync_debug_mode(mode):
        timeline.debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    return {
        "Stream": lambda device=None, **_: timeline.new_stream(device),
        "Event": CardEvent,
        "stream": timeline.on,
        "current_stream": timeline.current_stream,
        "default_stream": lambda device=None: timeline.defaults[timeline.index(device)],
        "synchronize": timeline.synchronize,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_sync_debug_mode": lambda: timeline.debug_mode,
    }


def _random_functions(generators, timeline):
    def generator(device=None):
        return generators[timeline.index(device)]

    return {
        "default_generators": generators,
        "manual_seed": lambda seed: generator().manual_seed(seed),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in generators],
        "get_rng_state": lambda device=None: generator(device).get_state(),
        "set_rng_state": lambda state, device=None: generator(device).set_state(state),
    }


def _with_cpu_for_cuda(function):
    """C++ takes our tensors for the CPU's, so it is the CPU's autocast that must be switched."""

    def call(device_type="cuda", *args):
        return function("cpu" if device_type == "cuda" else device_type, *args)

    return call


def _loading_to_gpu(load):
    def call(file, map_location=None, **options):
        if not _is_cuda(map_location):
            return load(file, map_location, **options)
        on_host = load(file, "cpu", **options)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(map_location), on_host)

    return call


def _seeing_functions(run_backward):
    """`_Functions` steps aside during each call, but a call of `backward` may recompute layers."""

    def call(*args, **kwargs):
        with _Functions():
            return run_backward(*args, **kwargs)

    return call


def _starting_with_gpu(start):
    """Modes belong to a thread, so each new one enters them too."""

    def call(thread):
        run = thread.run

        def run_with_gpu():
            # Not `with`: it sets a flag for the whole process, and the thread may outlive the GPU.
            _push_mode(_Operations())
            try:
                with _Functions():
                    run()
            finally:
                _pop_mode()

        thread.run = run_with_gpu
        start(thread)

    return call
