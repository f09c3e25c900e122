"""The instructions' other forms, which this machine would not choose for itself."""

import platform

import numba
import numpy as np
import pytest

from flashkm.backends.cpu import machine
from flashkm.backends.cpu.simd import full, load, store

ON_X86 = platform.machine() in ("x86_64", "AMD64")


@pytest.mark.parametrize("features", [[], *[["+sse2"]] * ON_X86], ids=str)
def test_multiply_pairs(monkeypatch, features):
    monkeypatch.setattr(machine, "_features", lambda _: features)

    @numba.njit
    def multiply(a, b, out):
        for at in range(0, len(out), 16):
            store(out, at, machine.multiply_pairs(load(a, at, 16), load(b, at, 16)))

    a, b = np.random.default_rng(0).integers(-32_767, 32_768, (2, 512), np.int16)
    out = np.empty(256, np.int32)
    multiply(a.view(np.int32), b.view(np.int32), out)
    assert (out == (a.astype(np.int64) * b).reshape(-1, 2).sum(axis=1)).all()


@pytest.mark.parametrize("is_generic", [False, True])
def test_add_quads_at_the_limits_of_its_sums(monkeypatch, is_generic):
    if is_generic:
        monkeypatch.setattr(machine, "_features", lambda _: [])

    @numba.njit
    def multiply(unsigned, signed, out):
        for at in range(0, len(out), 16):
            zero = full(16, np.int32(0))
            sums = machine.add_quads(zero, load(unsigned, at, 16), load(signed, at, 16))
            store(out, at, machine.add_quad_totals((zero,), (sums,))[0])

    rng = np.random.default_rng(0)
    unsigned, signed = rng.integers(256, size=1024), rng.integers(-64, 65, 1024)
    unsigned[:12], signed[:12] = 255, [64, 64, 1, 127, -64, -64, -128, 0, 127, 1, -1, -127]
    out = np.empty(256, np.int32)
    multiply(unsigned.astype(np.uint8).view(np.int32), signed.astype(np.int8).view(np.int32), out)
    assert (out == (unsigned * signed).reshape(-1, 4).sum(axis=1)).all()


@pytest.mark.parametrize("is_generic", [False, True])
def test_inverse_root_of_every_mantissa(monkeypatch, is_generic):
    if is_generic:
        monkeypatch.setattr(machine, "_features", lambda _: [])

    @numba.njit
    def invert(values, out):
        for at in range(0, len(out), 8):
            store(out, at, machine.inverse_root(load(values, at, 8)))

    values = np.arange(127 << 23, 129 << 23, dtype=np.int32).view(np.float32)
    out = np.empty_like(values)
    invert(values, out)
    assert np.abs(out * np.sqrt(values) - 1).max() < machine.ROOT_ERROR * 0.9


def test_every_float16_without_f16c(monkeypatch):
    monkeypatch.setattr(machine, "_features", lambda _: [])

    @numba.njit
    def widen(halves, out):
        for at in range(0, len(out), 8):
            store(out, at, machine.from_float16(load(halves, at, 8)))

    halves, out = np.arange(2**16, dtype=np.uint16), np.empty(2**16, np.float32)
    widen(halves, out)
    want = halves.view(np.float16).astype(np.float32)
    assert np.array_equal(out, want, equal_nan=True) and (np.signbit(out) == np.signbit(want)).all()
