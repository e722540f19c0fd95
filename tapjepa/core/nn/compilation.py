"""Compiled functions that fall back to eager ones where this machine cannot compile."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tapjepa.core.system.console import say


class Compiled:
    """A function that is compiled if that is `wanted`, and by default on a GPU."""

    def __init__(
        self, function: Callable[..., Any], device: torch.device, wanted: bool | None
    ) -> None:
        compiles = device.type == "cuda" if wanted is None else wanted
        self._compiled = torch.compile(function, dynamic=False) if compiles else None

    def attempt[Result](
        self, compiled: Callable[[Callable[..., Any]], Result], eager: Callable[[], Result]
    ) -> Result:
        """Call `compiled` with the compiled function. If that fails, use `eager` from now on.

        Compilers raise errors of every type, some only as a kernel is first launched. So after any
        error but a lack of memory, `eager` is tried, and the compiler is blamed only if `eager`
        works.
        """
        if self._compiled is None:
            return eager()
        already_handled = sys.exception()
        try:
            return compiled(self._compiled)
        except Exception as error:
            if shortage := _lack_of_memory(error, already_handled):
                raise shortage from None
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
        # Outside the handler, so that the failed attempt's tensors are freed.
        result = eager()
        say(f"Cannot compile on this machine, so running eagerly: {cause}")
        self._compiled = None
        return result


class Backpropagation:
    """The forward and backward passes of a loss, compiled as `Compiled` decides.

    `forward_context`, such as autocast, is entered for the forward pass alone.
    """

    def __init__(
        self,
        loss_function: Callable[..., Tensor],
        device: torch.device,
        wanted: bool | None,
        forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._loss_function, self._forward_context = loss_function, forward_context
        self._compiled = Compiled(loss_function, device, wanted)

    def __call__(
        self, parameters: Iterable[Tensor], scale: float | Tensor, *args: Any, eager: bool = False
    ) -> Tensor:
        """Add the gradient of `scale * loss_function(*args)` to each parameter's `grad`, once.

        Returns the loss, unscaled and detached. Set `eager` for a shape not worth compiling.
        After running out of memory, the gradients may be partial and must be zeroed.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]

        def run_eagerly() -> Tensor:
            with self._forward_context():
                loss = self._loss_function(*args)
            torch.autograd.backward(loss * scale, inputs=trained)
            return loss.detach()

        def run_compiled(loss_function: Callable[..., Tensor]) -> Tensor:
            with self._forward_context():
                loss = loss_function(*args)
            # Each graph's backward pass is compiled only as it is reached. So no gradient is
            # added until all are there, or the eager pass would count some twice.
            gradients = torch.autograd.grad(loss * scale, trained, allow_unused=True)
            _add_gradients(trained, gradients)
            return loss.detach()

        return run_eagerly() if eager else self._compiled.attempt(run_compiled, run_eagerly)


def _add_gradients(parameters: list[Tensor], gradients: Iterable[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is None:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad.add_(gradient)


def _lack_of_memory(
    error: BaseException | None, already_handled: BaseException | None
) -> BaseException | None:
    """The out-of-memory error that caused `error`, if any. The compiler wraps such errors."""
    while error is not None and error is not already_handled:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return None
