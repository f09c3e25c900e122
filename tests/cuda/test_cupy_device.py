"""What can be checked of the CuPy side without a card: arguments, views and discovery."""

import inspect
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from flashkm.backends.cuda import catalog, discover, signature
from flashkm.backends.cuda.backend import CudaBackend
from flashkm.backends.cuda.cupy_device import CupyDevice, Memory, pack_arguments
from flashkm.errors import DeviceError


def memory(shape=(6, 4), dtype="f4", device=0):
    return Memory(None, 1024, shape, np.dtype(dtype), device)


def test_every_launch_of_the_backend_passes_the_launchers_check(device, monkeypatch):
    compile_kernel, checked = device.compile, set()

    def checking(source, name):
        kernel, parameters = compile_kernel(source, name), signature.parameters(source, name)

        def launch(stream, grid, block, args, shared_bytes=0):
            stand_ins = [a if a is None or isinstance(a, np.generic) else memory() for a in args]
            pack_arguments(name, parameters, stand_ins, 0)
            checked.add(name)
            kernel(stream, grid, block, args, shared_bytes)

        return launch

    monkeypatch.setattr(device, "compile", checking)
    assert CudaBackend(device).self_check().startswith("passed")
    assert len(checked) >= 10


@pytest.mark.parametrize("name", [name for names in catalog.KERNELS.values() for name in names])
def test_every_signature_can_be_read(name):
    names = [parameter for parameter, _ in signature.parameters(catalog.source_of(name), name)]
    assert len(set(names)) == len(names) > 1 and not any(map(str.isupper, names))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([np.int32(1)], "takes 2 arguments, got 1"),
        ([1, memory()], "count must be int32"),
        ([np.int64(1), memory()], "count must be int32"),
        ([np.int32(1), np.zeros(3)], "bins must be a buffer on device 0"),
        ([np.int32(1), memory(device=1)], "bins must be a buffer on device 0"),
    ],
)
def test_the_launcher_refuses_wrong_arguments(args, message):
    parameters = signature.parameters(catalog.source_of("scan_bins"), "scan_bins")
    assert pack_arguments("scan_bins", parameters, [np.int32(7), memory()[1:]], 0) == (7, 1040)
    with pytest.raises(TypeError, match=message):
        pack_arguments("scan_bins", parameters, args, 0)


def test_views_of_memory_match_numpys():
    ours, theirs = memory(), np.zeros((6, 4), "f4")
    for take in (
        lambda a: a[2:99],
        lambda a: a[1:5].reshape((-1,)).view("u1")[16:48].view("f8").reshape((2, 2)),
    ):
        view, expected = take(ours), take(theirs)
        assert (view.shape, view.dtype) == (expected.shape, expected.dtype)
        assert view.address - 1024 == expected.ctypes.data - theirs.ctypes.data
    with pytest.raises(ValueError, match="cannot view"):
        ours.reshape((5, 5))


@pytest.fixture
def driverless():
    """A `CupyDevice` over the installed CuPy, which checks a call's arguments and then fails."""
    if discover._driver_has_a_card():
        pytest.skip("a card would run these calls on made-up addresses")
    import cupy

    device = CupyDevice.__new__(CupyDevice)
    vars(device).update(index=0, _cupy=cupy, _runtime=cupy.cuda.runtime, _modules={})
    device._current = nullcontext
    return device


@pytest.mark.filterwarnings("ignore:Exception ignored in.*Stream.__del__")  # one that was not made
def test_each_method_gets_through_cupy_to_the_missing_driver(driverless):
    device, cuda = driverless, driverless._cupy.cuda
    stream, anywhere, array = cuda.Stream.null, nullcontext(), np.zeros(8)
    event = cuda.Event.__new__(cuda.Event)
    event.ptr = 0
    on_a_card = SimpleNamespace(__dlpack_device__=lambda: (2, 0))
    for method, *arguments in [
        (CupyDevice, 0),
        (device.free_bytes,),
        (device.empty, anywhere, (2, 3), "f4"),
        (device._unpin, array),
        (device.adopt, anywhere, on_a_card, True),
        (device.stream,),
        (device.record, stream),
        (device.wait, stream, event),
        (device.synchronize, event),
        (device.copy, stream, memory(), memory()),
        (device.fill, stream, memory(), 0),
        *((device.compile, catalog.source_of(k), k) for k in ("commit", "neighbours<Tensor>")),
    ]:
        with pytest.raises(
            cuda.runtime.CUDARuntimeError, match=r"InsufficientDriver|NoDevice|Stub"
        ):
            method(*arguments)
    for method, *arguments in [(device.pinned, (2, 3), "f4"), (device.pin, array)]:
        with pytest.raises(MemoryError, match="cannot pin"):
            method(*arguments)


def test_the_host_writes_through_cupys_pinned_pointer(driverless):
    array = np.zeros((6, 4), "f4")
    block = SimpleNamespace(ptr=array.ctypes.data, size=array.nbytes)
    pointer = driverless._cupy.cuda.PinnedMemoryPointer(block, 0)
    driverless.host(Memory(pointer, pointer.ptr, array.shape, array.dtype, None)[2:3])[:] = 7
    assert array.sum(axis=1).tolist() == [0, 0, 28, 0, 0, 0]


def test_a_kernel_is_launched_as_cupys_raw_kernel_expects(driverless):
    calls = []

    class Function:
        shared_size_bytes = 1000

        def __call__(self, *arguments, **options):
            calls.append((self.max_dynamic_shared_size_bytes, *arguments, options))

    driverless._function = lambda *_: Function()
    driverless.properties = SimpleNamespace(shared_bytes=65536)
    kernel = driverless.compile(catalog.source_of("scan_bins"), "scan_bins")
    kernel(nullcontext(), (1,), (256,), [np.int32(7), memory()], 16)
    [(limit, grid, block, packed, options)] = calls
    assert (limit, grid, block, packed) == (64536, (1,), (256,), (7, 1024))
    cupy = driverless._cupy
    assert {"shared_size_bytes", "max_dynamic_shared_size_bytes"} < set(dir(cupy.RawKernel))
    function = cupy.cuda.function.Function.__new__(cupy.cuda.function.Function)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):  # once it has packed the arguments
        function(grid, block, packed, stream=cupy.cuda.Stream.null, **options)


@pytest.mark.parametrize(("before", "after"), [([], 1), ([0], 0), ([2], 2)])
def test_no_context_is_made_on_a_card_that_nobody_uses(driverless, before, after):
    """As in CUDA 12, selecting a card makes its context, and a new thread is on card 0."""
    selected, cuda = list(before), driverless._cupy.cuda

    @contextmanager
    def scope(index):
        previous = selected[-1] if selected else 0
        selected.append(index)
        yield
        selected.append(previous)

    assert callable(cuda.driver.ctxGetCurrent) and callable(cuda.runtime.setDevice)
    api = SimpleNamespace(ctxGetCurrent=lambda: len(selected))
    driverless._cupy = SimpleNamespace(cuda=SimpleNamespace(Device=scope, driver=api))
    driverless._runtime, driverless.index = SimpleNamespace(setDevice=selected.append), 1
    with CupyDevice._current(driverless):
        assert selected[-1] == 1
    assert set(selected) == {1, *before} and selected[-1] == after


@pytest.mark.gpu_only
def test_a_fit_on_the_second_card_leaves_the_first_alone():
    if len(discover.visible_devices()) < 2:
        pytest.skip("needs two cards")
    code = (
        "import ctypes, numpy, flashkm; flashkm.KMeans(2, device='cuda:1').fit(numpy.eye(9));"
        "flags, active = ctypes.c_uint(), ctypes.c_int(1);"
        "state = ctypes.CDLL('libcuda.so.1').cuDevicePrimaryCtxGetState;"
        "assert state(0, ctypes.byref(flags), ctypes.byref(active)) == active.value == 0"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def driver(monkeypatch, status):
    def load(name):
        if status is None:
            raise OSError(name)
        return SimpleNamespace(cuInit=lambda flags: status)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(discover, "ctypes", SimpleNamespace(CDLL=load))
    monkeypatch.setattr(discover, "_driver_has_a_card", inspect.unwrap(discover._driver_has_a_card))


@pytest.mark.parametrize(
    ("status", "present"), [(None, False), (100, False), (0, True), (803, True)]
)
def test_a_card_with_a_broken_driver_is_present(monkeypatch, status, present):
    driver(monkeypatch, status)
    assert discover.gpu_present() == present


@pytest.mark.parametrize("value", ["", "-1"])
def test_hidden_cards_are_absent(monkeypatch, value):
    driver(monkeypatch, 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert not discover.gpu_present()
    with pytest.raises(DeviceError, match="hides every GPU"):
        discover.visible_devices()


def old_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


CUPY = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=old_driver)))


@pytest.mark.parametrize(
    ("cupy", "status", "message"),
    [
        (None, 0, r"needs CuPy.*flashkm\[cuda13\]"),
        (CUPY, None, "no card or no driver"),
        (CUPY, 0, "InsufficientDriver.*update the driver"),
    ],
)
def test_the_error_names_the_cause(monkeypatch, cupy, status, message):
    driver(monkeypatch, status)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(DeviceError, match=message):
        discover.visible_devices()


def test_looking_for_a_card_does_not_import_cupy():
    code = (
        "import sys, flashkm.store.device; from flashkm.backends.cuda import discover;"
        "discover.gpu_present(); assert 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
