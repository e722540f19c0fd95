"""Choosing a device on machines whose GPU, driver and wheel do not agree."""

import ctypes

import pytest
import torch

from tapjepa import TapJepaError
from tapjepa.commands.cli import main
from tapjepa.core.nn import devices
from tapjepa.core.nn.devices import choose_device, cudnn_gradients_are_sound
from tapjepa.core.system import nvidia
from tests.simulated_gpu import Card, simulated_gpu

CUDA_13_TARGETS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
STUB_LIBRARY, NO_DEVICE, DRIVER_MISMATCH = 34, 100, 803


class Driver:
    """The calls of NVIDIA's libcuda that describe a device, with the numbers of cuda.h."""

    def __init__(self, name="Tesla T4", capability=(7, 5), version=13000, status=0):
        self.name, self.capability, self.version, self.status = name, capability, version, status

    def cuInit(self, _flags):
        return self.status

    def cuDeviceGet(self, _device, _ordinal):
        return 0

    def cuDeviceGetName(self, name, _length, _device):
        name.value = self.name.encode()

    def cuDeviceGetAttribute(self, value, attribute, _device):
        value[0] = {75: self.capability[0], 76: self.capability[1]}[attribute]

    def cuDriverGetVersion(self, version):
        version[0] = self.version


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a machine on which torch sees no GPU."""

    def set_up(driver, wheel="13.0", device_file=True):
        def load_library(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return driver

        monkeypatch.setattr(ctypes, "CDLL", load_library)
        monkeypatch.setattr(torch.version, "cuda", wheel)
        (tmp_path / "nvidiactl").touch()
        if device_file:
            (tmp_path / "nvidia0").touch()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(nvidia, "DEVICE_FOLDER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("driver", "wheel", "message"),
    [
        (Driver(), None, "Tesla T4: it was built without CUDA. Reinstall torch as its cu130"),
        (Driver("V100", (7, 0)), None, "V100: it was built without CUDA.* cu126"),
        (Driver(version=12020), "13.0", r"needs CUDA 13\.0.* stops at 12\.2\. Reinstall.* cu126"),
        (Driver(version=11040), "13.0", "driver to 525 or later.* cu126"),
        (Driver("RTX 5090", (12, 0), 12080), "13.0", "driver to 580 or later.* cu130"),
        (Driver("K80", (3, 7), 11040), "13.0", "No wheel"),
        (Driver(), "13.0", r"torch\.cuda\.init\(\)"),
        (Driver(status=DRIVER_MISMATCH), "13.0", "driver does not work: cuInit gives error 803"),
        (None, "13.0", "driver does not work: .* cannot be loaded"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_remedy(machine, driver, wheel, message):
    machine(driver, wheel)
    for name in ("auto", "cuda"):
        with pytest.raises(TapJepaError, match=f"{message}.*--device cpu"):
            choose_device(name)
    assert choose_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("driver", "device_file"),
    [(None, False), (Driver(status=STUB_LIBRARY), False), (Driver(status=NO_DEVICE), True)],
)
def test_a_job_that_was_given_no_gpu_gets_the_cpu(machine, driver, device_file):
    machine(driver, device_file=device_file)
    assert choose_device("auto").type == "cpu"


def test_a_device_file_that_cannot_be_opened_is_another_jobs(machine, tmp_path):
    machine(None, device_file=False)
    (tmp_path / "nvidia0").symlink_to("forbidden")
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_asks_for_the_cpu(machine, monkeypatch, hidden):
    machine(Driver(status=DRIVER_MISMATCH))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("capability", "targets", "remedy"),
    [
        ((7, 0), CUDA_13_TARGETS, "no kernels for sm_70. Reinstall torch as its cu126"),
        ((12, 0), ["sm_80", "sm_90", "compute_90a"], "no kernels for sm_120.* cu130"),
        ((8, 9), CUDA_13_TARGETS, None),
        ((12, 0), ["sm_80", "compute_90"], None),
    ],
)
def test_a_card_needs_kernels_that_run_on_it(monkeypatch, capability, targets, remedy):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with simulated_gpu(Card("Some card", capability, 1 << 34)):
        torch.cuda.get_arch_list.return_value = targets
        if remedy is None:
            assert choose_device("auto") == torch.device("cuda:0")
        else:
            with pytest.raises(TapJepaError, match=remedy):
                choose_device("auto")


@pytest.mark.parametrize(("chosen", "threads"), [(None, [3]), ("64", [])])
def test_threads_keep_to_the_jobs_cores_unless_the_user_chose(monkeypatch, chosen, threads):
    calls = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(devices, "cores", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    choose_device("cpu")
    assert calls == threads


@pytest.mark.parametrize(
    ("version", "tokens", "is_sound"),
    [(92400, 9792, False), (92400, 9728, True), (92600, 9792, True)],
)
def test_cudnn_is_not_trained_with_where_it_may_give_nan(monkeypatch, version, tokens, is_sound):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    assert cudnn_gradients_are_sound(torch.device("cuda"), tokens) is is_sound


def test_a_full_gpu_ends_in_a_message(monkeypatch):
    def fail(**_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nMore.")

    monkeypatch.setattr("tapjepa.commands.cli.app", fail)
    monkeypatch.setattr("tapjepa.commands.cli.reuse_freed_memory", lambda: None)
    with pytest.raises(SystemExit, match=r"CUDA out of memory\.\nIs another program"):
        main()
