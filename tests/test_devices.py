"""What docs/clusters.md promises: the choice of a device on awkward machines, and its scripts."""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch

from tapjepa import TapJepaError
from tapjepa.commands.cli import main
from tapjepa.core.nn import devices, unusable_gpus
from tapjepa.core.nn.devices import (
    choose_device,
    cudnn_gradients_are_sound,
    fastest_attention,
    has_bf16,
)
from tests.simulated_gpu import H100, T4, Card, simulated_gpu
from tests.toys import cli

MANUAL = Path(__file__).parents[1] / "docs/clusters.md"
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
    monkeypatch.setattr(unusable_gpus, "DEVICE_FOLDER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_up


@pytest.mark.parametrize(
    ("driver", "wheel", "message"),
    [
        (Driver(), None, r"Tesla T4 \(sm_75, with a driver for CUDA 13\.0\): .*without CUDA"),
        (Driver("V100", (7, 0), 12020), "13.0", r"V100 \(sm_70, .* 12\.2\): it needs CUDA 13\.0"),
        (Driver(version=11040), "12.6", r"11\.4\): it needs CUDA 12\.6\. Update the driver"),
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


def test_an_amd_card_that_torch_does_not_see_gives_the_cpu_as_the_manual_says(machine, tmp_path):
    machine(None, device_file=False)
    (tmp_path / "kfd").touch()
    assert choose_device("auto").type == "cpu"
    assert re.search(r"AMD[^.]* takes\sthe\sCPU", MANUAL.read_text())


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_hiding_the_gpus_asks_for_the_cpu(machine, monkeypatch, hidden):
    machine(Driver(status=DRIVER_MISMATCH))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("capability", "targets", "remedy"),
    [
        ((7, 0), CUDA_13_TARGETS, r"sm_70, with a driver for CUDA 13\.2.*only for sm_75, sm_80"),
        ((12, 0), ["sm_80", "sm_90", "compute_90a"], "sm_120.*only for sm_80, sm_90, compute_90a"),
        ((8, 9), CUDA_13_TARGETS, None),
        ((12, 0), ["sm_80", "compute_90"], None),
    ],
)
def test_a_card_needs_kernels_that_run_on_it(machine, capability, targets, remedy):
    machine(Driver("Another card", version=13020))
    with simulated_gpu(Card("Some card", capability, 1 << 34)):
        torch.cuda.get_arch_list.return_value = targets
        if remedy is None:
            assert choose_device("auto") == torch.device("cuda:0")
        else:
            with pytest.raises(TapJepaError, match=f"Some card .{remedy}"):
                choose_device("auto")


def test_bf16_is_asked_of_the_given_card_and_not_of_the_current_one():
    with simulated_gpu(H100, T4):
        for current in (0, 1):
            torch.cuda.set_device(current)
            assert [has_bf16(torch.device("cuda", index)) for index in (0, 1)] == [True, False]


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


@pytest.fixture
def cudnn(monkeypatch):
    """Stands in for `torch.backends.cudnn.version`, whose answer a process keeps."""
    monkeypatch.setattr(torch.backends.cudnn, "version", version := mock.Mock())
    monkeypatch.setattr(
        devices, "_cudnn_version", functools.cache(devices._cudnn_version.__wrapped__)
    )
    return version


@pytest.mark.parametrize(
    ("version", "tokens", "is_sound"),
    [(92400, 9792, False), (92400, 9728, True), (92600, 9792, True)],
)
def test_cudnn_is_not_trained_with_where_it_may_give_nan(cudnn, version, tokens, is_sound):
    cudnn.return_value = version
    assert cudnn_gradients_are_sound(torch.device("cuda"), tokens) is is_sound


@pytest.mark.parametrize(("answer", "is_used"), [(92600, True), (RuntimeError("SM < 7.5"), False)])
def test_attention_leaves_out_a_cudnn_that_torch_rejects(cudnn, answer, is_used):
    # torch raises only on the first call. After that it gives the version.
    cudnn.side_effect = [answer, 92600, 92600]
    with simulated_gpu():
        assert cudnn_gradients_are_sound(torch.device("cuda"), 9792) is is_used
        with fastest_attention():
            assert torch.backends.cuda.cudnn_sdp_enabled() is is_used


def test_training_goes_on_without_a_cudnn_that_torch_rejects(cudnn, toy, capsys):
    cudnn.side_effect = RuntimeError("cuDNN version incompatibility")
    with simulated_gpu():
        cli(*toy.train("probe.replicas=1", "probe.blocks=1"))
    assert capsys.readouterr().err.count("cuDNN version incompatibility") == 1
    assert (toy.work / "runs/default/replica0/outcome.json").exists()


def test_a_full_gpu_ends_in_a_message(monkeypatch):
    def fail(**_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nMore.")

    monkeypatch.setattr("tapjepa.commands.cli.app", fail)
    monkeypatch.setattr("tapjepa.commands.cli.reuse_freed_memory", lambda: None)
    with pytest.raises(SystemExit, match=r"CUDA out of memory\.\nIs another program"):
        main()


def slurm_script(job_name):
    scripts = re.findall(r"```sh\n(#!/bin/bash\n.*?)```", MANUAL.read_text(), re.DOTALL)
    (script,) = (script for script in scripts if f"--job-name={job_name}\n" in script)
    return script


@pytest.mark.parametrize(
    ("job_name", "array", "requeued"),
    [
        # The last task of an array has the array's own id as its job id.
        ("tapjepa-extract", {"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "15"}, "70_15"),
        ("tapjepa-train", {}, "70"),
    ],
)
def test_a_slurm_script_requeues_only_itself(tmp_path, job_name, array, requeued):
    activate = tmp_path / ".venv/bin/activate"
    activate.parent.mkdir(parents=True)
    activate.write_text(
        'scontrol() { echo "$@"; }; tapjepa() { kill -USR1 $$; }; srun() { tapjepa; }'
    )
    result = subprocess.run(
        ["bash", "-c", slurm_script(job_name)],
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "SLURM_JOB_ID": "70"} | array,
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"requeue {requeued}\n"


@pytest.mark.parametrize("job_name", ["tapjepa-extract", "tapjepa-train"])
def test_a_requeued_job_keeps_its_log(job_name):
    assert "#SBATCH --open-mode=append\n" in slurm_script(job_name)
