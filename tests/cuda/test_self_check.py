"""The first-use self-check, against kernels with planted faults."""

import numpy as np
import pytest

from flashkm.backends.cuda import selfcheck
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.errors import DeviceError, DeviceWarning
from tests.cuda.support import Run, blobs


def plant(monkeypatch, device, kernel, right, wrong):
    compile_kernel = device.compile

    def faulty(source, name):
        if name == kernel:
            assert right in source
            source = source.replace(right, wrong)
        return compile_kernel(source, name)

    monkeypatch.setattr(device, "compile", faulty)


def test_a_sound_device_passes(device):
    assert CudaBackend(device, tensor_cores=False).self_check() == "passed (portable kernels)"
    if device.properties.capability >= 80:
        assert CudaBackend(device).self_check() == "passed (tensor-core and portable kernels)"


@pytest.mark.emulator_only
def test_it_runs_once_a_device_in_the_memory_set_aside(device):
    CudaBackend(device).self_check()
    assert 0.8 * selfcheck.DEVICE_BYTES < device.counts.peak_bytes <= selfcheck.DEVICE_BYTES
    device.reset_counts()
    CudaBackend(device).self_check()
    assert not device.counts.launches


@pytest.mark.emulator_only
@pytest.mark.parametrize("card", [{"capability": 75}, {"shared_bytes": 64 * 1024}])
def test_a_card_that_cannot_run_the_tensor_kernel_is_not_asked_to(make_device, card):
    device = make_device(**card)
    Run(CudaBackend(device), *blobs(50, 5, 32)).step()
    assert not any("Tensor" in name for name in device.counts.launches)


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "symptom"),
    [
        ("rectangle<Tensor, false>", "c % 4 + 1]", "c % 4]", "labels are wrong"),
        ("rectangle<Tensor, true>", "(48 * ULP)", "0.01f", "cannot decide"),
        ("rectangle<Tensor, false>", "struct Tensor {", "struct Tensor { ?", "Error"),
    ],
    ids=["fragment", "bound", "syntax"],
)
def test_a_faulty_tensor_kernel_gives_way(monkeypatch, device, kernel, right, wrong, symptom):
    plant(monkeypatch, device, kernel, right, wrong)
    x, centroids = blobs(200, 9, 32)
    with pytest.warns(DeviceWarning, match=f"tensor-core kernel failed.*{symptom}") as caught:
        run = Run(CudaBackend(device), x, centroids)
        run.step()
        run.form_tiles()
        run.step()
        run.step(np.roll(centroids, 1, axis=0))
    assert len(caught) == 1
    assert "tensor-core kernel failed" in run.backend.self_check()


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "symptom"),
    [
        ("nearest_exact", "at < index", "at > index", "labels are wrong"),
        ("commit", "weights[row] : 1", "weights[row] : 2", "sums are wrong"),
        ("rectangle<Portable, true>", "- drift - growth", "- growth", "labels are wrong"),
    ],
    ids=["ties", "sums", "margins"],
)
def test_any_other_fault_is_an_error(monkeypatch, device, kernel, right, wrong, symptom):
    plant(monkeypatch, device, kernel, right, wrong)
    with pytest.raises(DeviceError, match=f'{symptom}; use device="cpu"'):
        CudaBackend(device).self_check()
