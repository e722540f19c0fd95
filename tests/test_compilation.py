"""Falling back to eager code, through torch's real compiler with back ends that fail."""

from functools import partial

import pytest
import torch
from torch import nn

from tapjepa.core.nn.compilation import Backpropagation
from tapjepa.core.nn.devices import maybe_compile

CPU = torch.device("cpu")
X = torch.tensor([1.0, 2.0])
NOTICE = "Cannot compile on this machine"


@pytest.fixture
def compiler(monkeypatch):
    """Installs a back end that raises `error` at the nth graph of a pass, and logs each graph."""
    from torch._dynamo.backends.common import aot_autograd

    def install(error=None, failing_pass=None, nth=1):
        def compile_graph(this_pass, graph, _inputs):
            graphs.append(this_pass)
            if this_pass == failing_pass and graphs.count(this_pass) == nth:
                raise error
            return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

        graphs = []
        backend = aot_autograd(
            fw_compiler=partial(compile_graph, "forward"),
            bw_compiler=partial(compile_graph, "backward"),
        )
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        return graphs

    yield install
    torch._dynamo.reset()


def two_graphs(first, second, x):
    hidden = first * x
    torch._dynamo.graph_break()
    return (second * hidden).sum()


def parameters():
    return [nn.Parameter(torch.tensor(values)) for values in ([3.0, 4.0], [5.0, 6.0])]


@pytest.mark.parametrize(
    ("failing_pass", "nth"), [(None, 0), ("forward", 2), ("backward", 1), ("backward", 2)]
)
def test_each_gradient_is_counted_once_wherever_compiling_fails(
    compiler, capsys, failing_pass, nth
):
    graphs = compiler(FileNotFoundError("no ptxas"), failing_pass, nth)
    backpropagate, weights = Backpropagation(two_graphs, CPU, wanted=True), parameters()
    losses = [backpropagate(weights, 0.5, *weights, X).item() for _ in range(2)]
    assert losses == [3 * 5 * 1 + 4 * 6 * 2] * 2
    assert [weight.grad.tolist() for weight in weights] == [[5, 12], [3, 8]]
    assert capsys.readouterr().err.count(NOTICE) == (1 if failing_pass else 0)
    assert graphs.count(failing_pass or "backward") == (nth or 2)


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_running_out_of_memory_is_not_taken_for_a_compilers_fault(compiler, capsys, failing_pass):
    graphs = compiler(torch.OutOfMemoryError("CUDA out of memory"), failing_pass)
    backpropagate, weights = Backpropagation(two_graphs, CPU, wanted=True), parameters()
    with pytest.raises(torch.OutOfMemoryError):
        backpropagate(weights, 1.0, *weights, X)
    backpropagate(weights, 1.0, *weights, X)
    assert graphs.count(failing_pass) == 3
    assert NOTICE not in capsys.readouterr().err


def test_the_callers_own_mistake_is_raised_as_it_is(compiler, capsys):
    compiler()
    with pytest.raises(RuntimeError, match="size of tensor a"):
        maybe_compile(lambda x: x + torch.ones(3), CPU, wanted=True)(X)
    assert NOTICE not in capsys.readouterr().err


def test_a_plain_function_falls_back_too(compiler, capsys):
    compiler(FileNotFoundError("no g++"), "forward")
    assert maybe_compile(lambda x: 2 * x, CPU, wanted=True)(X).tolist() == [2, 4]
    assert NOTICE in capsys.readouterr().err


def test_an_eager_call_compiles_nothing_and_autocasts_the_forward_pass_alone(compiler):
    def loss(weight):
        seen.append(torch.is_autocast_enabled("cpu"))
        return weight.sum()

    graphs, seen, (weight, _) = compiler(), [], parameters()
    weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    backpropagate = Backpropagation(loss, CPU, True, partial(torch.autocast, "cpu"))
    backpropagate([weight], torch.tensor(8.0), weight, eager=True)
    assert (graphs, seen, weight.grad.tolist()) == ([], [True, False], [8, 8])
