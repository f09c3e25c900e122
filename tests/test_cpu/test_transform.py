"""Float32 distances come from estimates, which must not change one of them."""

import numpy as np
import pytest

from flashkm.backends.cpu import CpuBackend


def both_dtypes(x, centroids):
    cpu, shape = CpuBackend(1), (len(x), len(centroids))
    single, double = np.empty(shape, np.float32), np.empty(shape)
    for out in single, double:
        cpu.all_distances(cpu.load(x, None, False), centroids, out)
    return single, double


@pytest.mark.parametrize("dim", [2, 7, 64, 333])
def test_distances_halfway_between_two_float32(dim):
    rng = np.random.default_rng(dim)
    x = rng.normal(size=(1001, dim))
    x *= (1 + 2.0**-24) / np.linalg.norm(x, axis=1, keepdims=True)
    single, double = both_dtypes(x, np.vstack([np.zeros(dim), x[:2]]))
    assert set(single[:, 0]) == {1, 1 + 2.0**-23}
    assert (single == double.astype(np.float32)).all()
