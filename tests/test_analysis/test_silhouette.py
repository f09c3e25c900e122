import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import random_array
from scipy.spatial.distance import cdist
from sklearn import metrics

from flashkm import silhouette_score
from flashkm.errors import InputError
from tests.test_analysis.support import blobs

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", ["sift", "glosses"])
def test_exact_equals_scikit_learn_on_the_stated_sample(name, metric):
    x = np.load(DATA / f"{name}.npy")
    labels = cdist(x, x[:7], metric).argmin(axis=1)
    score = silhouette_score(x, labels, metric=metric, sample_size=300)
    at = score.sample
    expected = metrics.silhouette_score(x[at].astype(float), labels[at], metric=metric)
    assert score == pytest.approx(expected, abs=1e-9)
    assert f"exact silhouette on a sample of 300 of {len(x):,} rows" in repr(score)
    assert pickle.loads(pickle.dumps(score)).method == score.method


def test_singletons_duplicates_and_text_labels(engine):
    x = np.array([[0.0], [0], [0], [0], [1], [5], [6], [40]])
    labels = np.array(list("aabbcddz"))
    score = silhouette_score(x, labels, device=engine)
    assert score == pytest.approx(metrics.silhouette_score(x, labels), abs=1e-12)
    assert score.method == "exact silhouette on all 8 rows"


def test_an_offset_cancels_nothing():
    x, labels = blobs(200, 3, 4)
    x = x.round(3)
    assert silhouette_score(x + 1e8, labels) == pytest.approx(silhouette_score(x, labels), abs=1e-7)


def test_sparse_rows():
    x, labels = random_array((120, 40), density=0.3, format="csr", rng=0), np.arange(120) % 3
    score = silhouette_score(x, labels, sample_size=90)
    expected = metrics.silhouette_score(x[score.sample], labels[score.sample])
    assert score == pytest.approx(expected, abs=1e-9)


def test_the_memory_limit_holds_and_changes_nothing():
    x, labels = blobs(3000, 4, 5)
    free = silhouette_score(x, labels)
    tracemalloc.start()
    limited = silhouette_score(x, labels, memory_limit="2MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert limited == free
    assert peak < 2e6  # the distances would take 72 MB


def test_the_centroid_form_covers_all_rows(engine):
    x, _ = blobs(300, 5, 4)
    first, second = np.sort(cdist(x, x[:6]), axis=1)[:, :2].T
    score = silhouette_score(x, centroids=x[:6], device=engine)
    assert score == pytest.approx(np.mean(1 - first / second), abs=1e-12)
    assert score.method == "centroid-based silhouette on all 300 rows"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either labels"),
        ({"labels": [0, 1]}, "expected 4, one a row"),
        ({"labels": [0, 0, 0, 0]}, "1 distinct labels"),
        ({"labels": [0, 1, 2, 3]}, "fewer than the rows"),
        ({"centroids": [[0, 0, 0, 0]]}, "at least 2 centroids"),
        ({"centroids": [[0], [1]]}, "rows of 4 finite numbers"),
        ({"labels": [0, 0, 1, 1], "sample_size": 0.5}, "sample_size"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        silhouette_score(np.eye(4), **arguments)


def test_nan_in_the_sample_is_named_by_its_row_in_the_whole():
    x, labels = blobs(100, 2, 2)
    row = silhouette_score(x, labels, sample_size=20).sample[-1]
    x[row, 1] = np.nan
    with pytest.raises(InputError, match=f"row {row} of X has NaN"):
        silhouette_score(x, labels, sample_size=20)


def test_labels_are_not_taken_for_centroids():
    with pytest.raises(InputError, match="centroids must be a 2D array"):
        silhouette_score(np.eye(4), centroids=np.arange(4))
