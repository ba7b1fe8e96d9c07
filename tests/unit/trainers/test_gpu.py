"""Tests of GPU detection, with a file for the device and a stand-in for cuSOLVER."""

import shutil
from pathlib import Path

import pytest
from psutil import _psutil_linux

from dujour.core.errors import DujourError
from dujour_trainers import gpu


@pytest.fixture
def cusolver_path(tmp_path, monkeypatch):
    """Return the stand-in library, on a host that appears to have a GPU and the `gpu` extra."""
    path = tmp_path / "nvidia/cusolver/lib/libcusolver.so.11"
    path.parent.mkdir(parents=True)
    shutil.copyfile(_psutil_linux.__file__, path)
    (tmp_path / "nvidia0").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return path


def test_cusolver_is_preloaded(cusolver_path):
    gpu.preload_cusolver()

    assert str(cusolver_path) in Path("/proc/self/maps").read_text()


def test_unlisted_gpu_fails_unless_it_is_hidden(cusolver_path, monkeypatch):
    gpu.validate_gpu_count(1)
    with pytest.raises(DujourError, match="TensorFlow lists no GPU"):
        gpu.validate_gpu_count(0)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    gpu.validate_gpu_count(0)
