"""The simulated GPU computes what the CPU does, and catches what a real card would punish."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.gpus import never_waiting
from tests.simulated_gpu import H100, T4, Card, simulated_gpu
from tests.simulated_streams import RaceError

VALUES = [1.0, 2.0, 3.0]


@pytest.fixture
def h100():
    with simulated_gpu(H100) as gpu:
        yield gpu


def on_gpu():
    return torch.tensor(VALUES, device="cuda")


def pinned():
    return torch.tensor(VALUES).pin_memory()


@pytest.mark.parametrize(
    ("card", "capability", "gigabytes"), [(H100, (9, 0), 80), (T4, (7, 5), 16)]
)
def test_the_card_is_there_only_inside_the_context(card, capability, gigabytes):
    before = torch.cuda.is_available()
    with simulated_gpu(card):
        assert torch.cuda.is_available()
        assert torch.cuda.get_device_name(0) == card.name
        assert torch.cuda.get_device_capability() == capability
        memory = torch.cuda.get_device_properties("cuda").total_memory
        assert memory == pytest.approx(gigabytes * 1e9, rel=0.07)
        assert torch.cuda.is_bf16_supported(including_emulation=False) == (card is H100)
        assert on_gpu().device == torch.device("cuda:0")
    assert torch.cuda.is_available() == before


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x @ torch.ones(3),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.where(torch.ones(3, dtype=torch.bool), x, x),
        lambda x: torch.zeros(()).add_(x[0]),
        lambda x: torch.ones(3)[x.long() - 1],
        lambda x: x.gather(0, torch.tensor([0])),
        lambda x: nn.Linear(3, 3)(x),
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_mixed_devices_are_refused(h100, mix):
    with pytest.raises(RuntimeError, match=r"same device|device type for generator"):
        mix(on_gpu())


@pytest.mark.parametrize(
    "block",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0] > 0),
        lambda x: f"{x[0]:.1f}",
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x[[0, 1]],
        lambda x: x.unique(),
        lambda x: torch.equal(x, x),
        lambda x: x.copy_(pinned()),
        lambda x: x.new_tensor(1.0),
        lambda _: torch.tensor(1.0, device="cuda"),
        lambda _: torch.ones(3).to("cuda", non_blocking=True),
        lambda _: torch.cuda.synchronize(),
        lambda _: torch.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_whatever_blocks_the_host_is_recorded_and_can_be_forbidden(h100, block):
    x = on_gpu()
    h100.waits.clear()
    block(x)
    assert h100.waits
    with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        block(x)


def test_ordinary_work_does_not_block(h100):
    with never_waiting():
        x = pinned().to("cuda", non_blocking=True)
        x = torch.where(x > 1, x, 0.0) * torch.tensor(2.0)
        x[:1] = 7
        x[x > 6.5] = 5
        x = x[torch.arange(2, -1, -1, device=x.device)].unsqueeze_(0)
    assert h100.waits == []
    assert x.tolist() == [[6, 4, 5]]


def test_a_copy_to_the_host_lands_only_with_a_later_event_of_its_own_stream(h100):
    x, stream = on_gpu(), torch.cuda.current_stream()
    too_early = stream.record_event()
    host = x.to("cpu", non_blocking=True)
    copied = stream.record_event()
    too_early.synchronize()
    torch.cuda.Stream().synchronize()
    assert not set(host.numpy()) & set(VALUES)
    with pytest.raises(RaceError, match="not waited for"):
        host.sum()
    copied.synchronize()
    assert host.tolist() == VALUES


def upload_on_a_side_stream(buffer):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        return side, buffer.to("cuda", non_blocking=True)


@pytest.mark.parametrize(
    "wait",
    [
        lambda side: side.synchronize(),
        lambda side: torch.cuda.current_stream().wait_stream(side),
        lambda side: side.record_event().wait(),
    ],
)
def test_a_copy_on_a_side_stream_must_be_waited_for(h100, wait):
    side, x = upload_on_a_side_stream(pinned())
    with pytest.raises(RaceError, match="another stream"):
        x.sum()
    wait(side)
    assert x.sum().item() == 6


def test_a_side_stream_may_not_overwrite_what_is_still_being_read(h100):
    x = on_gpu()
    x.sum()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RaceError, match="another stream"):
        x.copy_(pinned(), non_blocking=True)


def test_a_pinned_buffer_may_be_reused_only_once_the_host_has_waited(h100):
    side, x = upload_on_a_side_stream(buffer := pinned())
    side.synchronize()
    buffer.numpy()[:] = 0
    assert x.tolist() == VALUES

    side, x = upload_on_a_side_stream(buffer)
    torch.cuda.current_stream().wait_stream(side)
    buffer.numpy()[:] = 1
    with pytest.raises(RaceError, match="pinned buffer changed"):
        x.tolist()


def test_memory_that_crosses_streams_needs_record_stream(h100):
    def use_and_free(record):
        side, x = upload_on_a_side_stream(pinned())
        side.synchronize()
        if record:
            x.record_stream(torch.cuda.current_stream())
        x.sum()
        del x
        with torch.cuda.stream(side):
            torch.ones(3, device="cuda")

    use_and_free(record=True)
    with pytest.raises(RaceError, match="record_stream"):
        use_and_free(record=False)


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))


def train(network, steps, found_inf=None):
    device = next(network.parameters()).device
    optimiser = torch.optim.AdamW(network.parameters(), lr=0.1, fused=True)
    optimiser.found_inf = found_inf
    x = torch.arange(12.0, device=device).view(4, 3)
    for _ in range(steps):
        optimiser.zero_grad()
        F.cross_entropy(network(x), torch.arange(4, device=device) % 2).backward()
        optimiser.step()
    return optimiser


def test_training_gives_the_cpus_weights_without_waiting(h100):
    ours, expected = small_network().to("cuda"), small_network()
    train(expected, 3)
    with never_waiting():
        train(ours, 3, found_inf=torch.zeros((), device="cuda"))
        skipping = train(ours, 2, found_inf=torch.ones((), device="cuda"))
    torch.testing.assert_close(ours.state_dict()["0.weight"].cpu(), expected[0].weight.detach())
    assert {state["step"].item() for state in skipping.state.values()} == {0}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_cudas_rules_also_when_a_layer_is_recomputed(h100, dtype):
    network, x = small_network().cuda(), on_gpu()
    with torch.autocast("cuda", dtype):
        hidden = network[0](x)
        assert hidden.dtype == dtype
        assert {hidden.softmax(0).dtype, hidden.sum().dtype, network[1](hidden).dtype} == {x.dtype}
        plain, recomputed = network(x), checkpoint(network, x, use_reentrant=False)
    gradients = [torch.autograd.grad(y.sum(), network[0].weight)[0] for y in (plain, recomputed)]
    assert torch.equal(*gradients)
    assert gradients[0].dtype == torch.float32


def test_inference_mode_follows_the_same_rules(h100):
    network, expected = small_network().cuda(), small_network()(torch.tensor(VALUES))
    with torch.inference_mode():
        logits = network(on_gpu()[None])[0]
        with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
            logits[0].item()
        torch.testing.assert_close(logits.cpu(), expected)


def test_the_older_card_overflows_in_fp16_and_has_no_bf16():
    with simulated_gpu(T4):
        x = on_gpu()[None] * 200
        with torch.autocast("cuda"):
            assert (x @ x.T).isinf().item()
        with torch.autocast("cuda", torch.bfloat16), pytest.raises(RuntimeError, match="bf16"):
            x @ x.T


def int8(*shape):
    return torch.ones(shape, dtype=torch.int8, device="cuda")


def test_int8_products_are_exact_in_int32_and_do_not_block(gpu):
    torch.manual_seed(0)
    x, weight = (torch.randint(-128, 128, (rows, 2048), dtype=torch.int8) for rows in (17, 8))
    x[0] = weight[0] = 127
    x_on_gpu, weight_on_gpu = x.cuda(), weight.cuda()
    with never_waiting():
        product = torch._int_mm(x_on_gpu, weight_on_gpu.T)
    assert (product.dtype, product.device) == (torch.int32, gpu.device)
    assert product.tolist() == (x.long() @ weight.long().T).tolist()


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (lambda: (int8(16, 16), int8(8, 16).T), "greater than 16"),
        (lambda: (int8(17, 12), int8(8, 12).T), "multiple of 8, but got 12"),
        (lambda: (int8(17, 16), int8(4, 16).T), "multiple of 8, but got 4"),
        (lambda: (int8(2, 17, 16), int8(8, 16).T), "dimension 2"),
        (lambda: (int8(17, 16).byte(), int8(8, 16).T), "Char"),
        (lambda: (int8(17, 16), int8(16, 8)), "NOT_SUPPORTED"),
        (lambda: (int8(16, 17).T, int8(8, 16).T), "NOT_SUPPORTED"),
        (lambda: (int8(17, 18)[:, :16], int8(8, 16).T), "NOT_SUPPORTED"),
        (lambda: (int8(17, 20)[:, 1:17], int8(8, 16).T), "NOT_SUPPORTED"),
    ],
)
def test_int8_products_keep_to_cudas_shapes_and_layouts(h100, operands, message):
    with pytest.raises(RuntimeError, match=message):
        torch._int_mm(*operands())


def test_a_card_before_sm_70_has_no_int8_products():
    p100 = Card("Tesla P100", (6, 0), 1 << 34)
    with simulated_gpu(p100), pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
        torch._int_mm(int8(17, 16), int8(8, 16).T)


def test_dropout_draws_from_the_cards_own_generator(h100):
    def mask():
        return F.dropout(torch.ones(64, device="cuda"), 0.5).tolist()

    torch.manual_seed(1)
    host_state = torch.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        first = mask()
    with torch.random.fork_rng(devices=[]):
        assert mask() == first
    assert mask() != first
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.manual_seed(1)
    assert mask() == first
    assert set(first) == {0, 2}


def test_tensors_are_saved_loaded_and_copied(h100):
    network, file = small_network().cuda(), io.BytesIO()
    optimiser = train(network, 1)
    torch.save({"x": on_gpu(), "optimiser": optimiser.state_dict()}, file)
    file.seek(0)
    saved = torch.load(file, map_location="cuda", weights_only=True)
    assert saved["x"].is_cuda
    assert saved["x"].tolist() == VALUES
    (resumed := train(network, 0)).load_state_dict(saved["optimiser"])
    torch.testing.assert_close(resumed.state_dict()["state"], optimiser.state_dict()["state"])

    weights = safetensors.torch.load(safetensors.torch.save(network.state_dict()))
    twin = copy.deepcopy(network)
    nn.init.zeros_(network[0].weight)
    assert twin[0].weight.tolist() == weights["0.weight"].tolist() != network[0].weight.tolist()


def test_threads_see_the_card_and_have_their_own_current_stream(h100):
    def work():
        return torch.cuda.current_stream(), (pinned().to("cuda") + on_gpu()).tolist()

    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == (torch.cuda.default_stream(), [2, 4, 6])


def test_each_thread_has_its_own_current_card():
    def current():
        return torch.cuda.get_device_name(), on_gpu().device, torch.cuda.current_stream().device

    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    with simulated_gpu(H100, T4), ThreadPoolExecutor(1) as thread:
        torch.cuda.set_device(1)
        assert current() == (T4.name, second, second)
        assert thread.submit(current).result() == (H100.name, first, first)
        for switch in (torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream(first))):
            with switch:
                assert current() == (H100.name, first, first)
            assert torch.cuda.current_device() == 1


def test_cards_do_not_mix():
    with simulated_gpu(H100, T4):
        with pytest.raises(RuntimeError, match="same device"):
            on_gpu() + torch.ones(3, device="cuda:1")
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            torch.ones(3, device="cuda:2")


def test_waiting_for_the_current_card_does_not_wait_for_another():
    with simulated_gpu(H100, T4):
        host = torch.tensor(VALUES, device="cuda:1").to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        torch.cuda.synchronize()
        with pytest.raises(RaceError, match="not waited for"):
            host.sum()
        torch.cuda.synchronize("cuda:1")
        assert host.tolist() == VALUES
