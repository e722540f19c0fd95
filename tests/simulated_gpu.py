"""A simulated GPU, on which code for CUDA runs with real values and is held to CUDA's rules.

It raises on mixed devices and on races between the host and streams, and records whatever would
block the host. It is stricter than a card in two ways: `set_sync_debug_mode` also objects to events
and to copies from unpinned memory, and a card without bf16 refuses bf16 products rather than
emulating them. It has no real kernels, compiler, NCCL, timing events, `torch.Generator("cuda")` or
limit on memory, and child processes do not see it.
"""

import importlib
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from tests.simulated_kernels import CUDA, DISGUISE, GpuTensor, Kernels, is_pinned, pin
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
def simulated_gpu(card=H100):
    """Make `card` this process's one GPU, in this thread and in those that it starts."""
    with installed(Kernels(card)) as gpu:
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
            yield Gpu(kernels.card, True, timeline.waits)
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
            return args[0].to(DISGUISE, non_blocking=kwargs.get("non_blocking", False))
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
        function, kwargs = torch.tensor, {"dtype": args[0].dtype, "device": DISGUISE} | kwargs
        args = args[1:]
    from_values = function in (torch.tensor, torch.as_tensor, torch.asarray)
    if from_values and kwargs.get("device") == DISGUISE and not isinstance(args[0], GpuTensor):
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = function(*args, **kwargs | {"device": "cpu"}).to(DISGUISE)
        return tensor.requires_grad_() if requires_grad else tensor
    return function(*args, **kwargs)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def _disguised(device):
    if _is_cuda(device) and torch.device(device).index:
        raise RuntimeError(f"CUDA error: invalid device ordinal in {device}")
    return DISGUISE if _is_cuda(device) else device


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
        torch.cuda: _card_functions(kernels.card)
        | _stream_functions(kernels.timeline)
        | _random_functions(kernels.generator),
        torch.accelerator: {
            "current_accelerator": lambda **_: torch.device("cuda"),
            "current_stream": lambda *_: kernels.timeline.current,
        },
        torch.autograd: {
            "_engine_run_backward": _seeing_functions(torch.autograd._engine_run_backward)
        },
        # `parameter.data = ...`, which `Module.to` does by default, cannot change a tensor's class.
        torch.__future__: {"_overwrite_module_params_on_conversion": True},
        threading.Thread: {"start": _starting_with_gpu(threading.Thread.start)},
    }


def _card_functions(card):
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name, major=major, minor=minor, total_memory=card.memory_bytes
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "device": nullcontext(),
        "empty_cache": None,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "get_arch_list": [f"sm_{major}{minor}"],
        "mem_get_info": (card.memory_bytes, card.memory_bytes),
        "is_current_stream_capturing": False,
    }
    functions = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    return functions | {
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.has_bf16,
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
        "Stream": lambda *_, **__: timeline.new_stream(),
        "Event": CardEvent,
        "stream": timeline.on,
        "current_stream": lambda device=None: timeline.current,
        "default_stream": lambda device=None: timeline.default,
        "synchronize": lambda device=None: timeline.wait("synchronize", timeline.everything()),
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_sync_debug_mode": lambda: timeline.debug_mode,
    }


def _random_functions(generator):
    return {
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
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
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, load(file, "cpu", **options))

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
