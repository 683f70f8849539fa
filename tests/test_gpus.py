"""What is said about a GPU that cannot be used. The driver's answers are stand-ins."""

import pynvml
import pytest
import torch

from unpatch import UnpatchError
from unpatch.actors import gpus


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("driver", "cuda", "words"),
    [
        ("550.54.15", "13.2", r"needs NVIDIA driver 580 or later, and the driver here is 550\.54"),
        ("580.65.06", "13.2", "it says: no kernel image"),
        ("580.65.06", None, "built without CUDA"),
        ("", "13.2", "No NVIDIA driver"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused(monkeypatch, driver, cuda, words):
    monkeypatch.setattr(gpus, "installed", lambda: gpus.Cards(driver, (80e9,)))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch, "ones", raising(RuntimeError("no kernel image\nand a trace")))
    with pytest.raises(UnpatchError, match=f"{words}.*set CUDA_VISIBLE_DEVICES="):
        gpus.device()


@pytest.mark.parametrize("hiding", ["", "-1", "NoDevFiles"])
def test_a_broken_driver_is_refused_unless_its_gpus_are_hidden(monkeypatch, hiding):
    mismatch = pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    monkeypatch.setattr(pynvml, "nvmlInit", raising(mismatch))
    monkeypatch.setenv(gpus.VISIBLE, "1,0")
    with pytest.raises(UnpatchError, match="driver does not work"):
        gpus.device()
    monkeypatch.setenv(gpus.VISIBLE, hiding)
    assert gpus.device() == "cpu"


def test_only_a_full_gpu_is_called_one():
    with (
        pytest.raises(UnpatchError, match=r"out of memory in training\. Lower it\."),
        gpus.explaining_memory("in training", "Lower it."),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    with pytest.raises(RuntimeError, match="shapes"), gpus.explaining_memory("", ""):
        raise RuntimeError("shapes differ")


def test_renderers_take_a_quarter_of_each_gpu(monkeypatch):
    monkeypatch.setattr(gpus, "installed", lambda: gpus.Cards("580", (24e9, 80e9)))
    assert gpus.renderers_that_fit(2) == 20
    with pytest.raises(UnpatchError, match="renderer: software"):
        gpus.renderers_that_fit(0)
