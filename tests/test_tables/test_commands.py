import csv
import json

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from flashkm import KMeans, open_table
from flashkm.cli import main
from flashkm.errors import InputError
from flashkm.sources import ArraySource
from flashkm.tables import Scaled, Scaling
from tests.test_tables.test_reading import CLEAN, SAVED

PLANTED = np.arange(60) % 2
PEOPLE = np.random.default_rng(0).normal([30, 1, 50_000], [2, 0.2, 9000], (60, 3)).round(2)
PEOPLE[:, :2] += PLANTED[:, None] * [35, 3]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        "people.csv",
        [["id", "age", "rooms", "income"], *([f"{n:03}", *r] for n, r in enumerate(PEOPLE))],
    )


def write(name, rows):
    with open(name, "w", encoding="utf-8", newline="") as file:  # noqa: PTH123
        csv.writer(file).writerows(rows)


def read(name):
    with open(name, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return list(csv.reader(file))


def run(line):
    return main([*line.split(), "--quiet"])


def test_tables_are_standardised_and_centroids_come_in_their_units(capsys):
    assert run("fit people.csv -k 2 --n-init 3 -o m") == 0
    said = capsys.readouterr().out
    assert "Columns used (3): age, rooms, income\nColumns left out: id (an identifier)\n" in said
    labels = np.load("m/labels.npy")
    assert adjusted_rand_score(labels, PLANTED) == 1
    header, *centroids = read("m/centroids.csv")
    assert header == ["cluster", "age", "rooms", "income"]
    means = [[j, *PEOPLE[labels == j].mean(axis=0)] for j in range(2)]
    np.testing.assert_allclose(np.array(centroids, float), means)
    assert read("m/labels.csv")[:2] == [["row", "id", "cluster"], ["2", "000", str(labels[0])]]

    assert run("fit people.csv -k 2 --scale none -o raw") == 0
    assert adjusted_rand_score(np.load("raw/labels.npy"), PLANTED) < 0.1


@pytest.mark.parametrize("option", ["--sample 30", "--mini-batch"])
def test_other_ways_to_fit(option):
    assert run(f"fit people.csv -k 2 --columns age,rooms {option} -o m") == 0
    assert adjusted_rand_score([row[2] for row in read("m/labels.csv")[1:]], PLANTED) == 1
    assert run("report m people.csv") == 0


def test_cosine_centroids_in_the_original_units_are_means():
    assert run("fit people.csv -k 2 --metric cosine -o m") == 0
    means = PEOPLE[np.load("m/labels.npy") == 1].mean(axis=0)
    np.testing.assert_allclose(np.array(read("m/centroids.csv")[2][1:], float), means)


def test_every_form_gives_the_same_bytes(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode())
    (tmp_path / "b.CSV").write_bytes(SAVED["all at once"].encode())
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("a.csv"), "c.parquet")
    found = set()
    for name in ("a.csv", "b.CSV", "c.parquet"):
        assert run(f"fit {name} -k 3 -o m") == 0
        found.add((np.load("m/centroids.npy").tobytes(), np.load("m/labels.npy").tobytes()))
    assert len(found) == 1


def test_assign_finds_columns_by_name_and_uses_the_fits_scaling_and_means(capsys):
    assert run("fit people.csv -k 2 -o m") == 0
    write("new.csv", [["INCOME", "height", "Rooms", "Age"], ["", 1.8, 4, 66], [1e4, "", 4.5, 64]])
    assert run("assign m new.csv -o out") == 1
    assert "row 2 of new.csv has no value in column 'INCOME'" in capsys.readouterr().err
    assert run("assign m new.csv --missing mean -o out") == 0
    scaled = StandardScaler().fit(PEOPLE).transform([[66, 4, PEOPLE[:, 2].mean()], [64, 4.5, 1e4]])
    distances = np.square(scaled[:, None] - np.load("m/centroids.npy")).sum(axis=2)
    np.testing.assert_allclose(np.load("out/distances.npy"), distances.min(axis=1))

    fitted = open_table("people.csv", exclude=["id"])
    new = open_table("new.csv", missing="mean", like=fitted)
    np.testing.assert_allclose(new.read(0, 2), scaled, atol=1e-12)
    assert (
        KMeans(2, random_state=0).fit(fitted).predict(new).tolist()
        == distances.argmin(axis=1).tolist()
    )

    write("short.csv", [["age", "income"], [30.5, 1]])
    assert run("assign m short.csv -o out") == 1
    assert "no column 'rooms'" in capsys.readouterr().err


def test_results_line_up_with_the_table_when_rows_are_dropped(capsys):
    write("gaps.csv", [["a", "b"], [0, 0.5], [1, ""], [9, 9], ["", 3], [9, 8]])
    np.save("w.npy", [1, 7, 1, 7, 3])
    assert run("fit gaps.csv -k 2 --missing drop --weights w.npy -o m") == 0
    assert "2 of 5 rows dropped" in capsys.readouterr().out
    low, _, high, *_ = labels = np.load("m/labels.npy").tolist()
    assert labels == [low, -1, high, -1, high] and low != high
    assert float(read("m/centroids.csv")[1 + high][2]) == pytest.approx(8.25)
    assert run("assign m gaps.csv --missing drop -m 2 -o out") == 0
    assert read("out/labels.csv")[1:] == [[str(row), str(j)] for row, j in enumerate(labels, 2)]
    assert np.isnan(np.load("out/distances.npy")[:, 0]).tolist() == [j < 0 for j in labels]
    assert run("assign m gaps.csv --missing drop --members -o out") == 1
    assert run("report m gaps.csv") == 0


def test_names_and_ids_stay_text_in_a_spreadsheet():
    ids = ["=1+1", "@SUM(A1)", " +cmd", "-2+3", "-5", 'a,"b"\nc']
    write("t.csv", [["id", "=x", "y"], *([name, n / 2, 1] for n, name in enumerate(ids))])
    assert run("fit t.csv -k 2 -o m") == 0
    assert [row[1] for row in read("m/labels.csv")[1:]] == ["'" + name for name in ids[:4]] + ids[
        4:
    ]
    assert read("m/centroids.csv")[0] == ["cluster", "'=x", "y"]


@pytest.mark.parametrize(
    ("method", "scaler"), [("standard", StandardScaler), ("minmax", MinMaxScaler)]
)
def test_scaling_equals_scikit_learns(method, scaler):
    x = np.random.default_rng(0).normal([1e6, 0, 7], [1, 1e-3, 0], (30_000, 3))
    scaled = Scaled(ArraySource(x), Scaling.fit(ArraySource(x), method))
    np.testing.assert_allclose(scaled.read(0, len(x)), scaler().fit_transform(x), atol=1e-7)
    np.testing.assert_allclose(scaled.scaling.undo(scaled.take(np.array([9, 2]))), x[[9, 2]])


def test_vectors_are_scaled_only_on_request(tmp_path, capsys):
    np.save("x.npy", PEOPLE.astype(np.float32))
    assert run("fit x.npy -k 2 -o plain") == 0
    assert "scaling" not in json.loads((tmp_path / "plain/model.json").read_text())["data"]
    assert run("fit x.npy -k 2 --scale minmax -o m") == run("assign m x.npy -o out") == 0
    labels = np.load("out/labels.npy")
    assert adjusted_rand_score(labels, PLANTED) == 1
    unscaled = np.load("m/centroids_unscaled.npy")
    np.testing.assert_allclose(unscaled[0], PEOPLE[labels == 0].mean(axis=0), rtol=1e-5)

    assert run("fit x.npy -k 2 -o m") == 1
    assert "centroids_unscaled.npy would not match" in capsys.readouterr().err
    assert run("fit x.npy -k 2 --missing drop -o other") == 1
    assert "--missing is for tables" in capsys.readouterr().err


def test_the_input_is_never_replaced(tmp_path):
    before = (tmp_path / "people.csv").rename("labels.csv").read_bytes()
    assert run("fit labels.csv -k 2 -o .") == 1
    assert (tmp_path / "labels.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit people.csv -k 2 -o m --column age", "choose its columns with --columns"),
        ("fit people.csv -k 2 -o m --dtype uint8 --dim 1", "people.csv is a table"),
        ("fit people.parquet -k 2 -o m --column age", "Choose plain columns with --columns"),
        ("fit people.parquet -k 2 -o m --columns emb", "give --column, not --columns"),
        ("fit people.csv -k 2 -o people.parquet", "people.parquet is a file"),
        ("assign model people.csv -o out --id-column id", "labels.csv will list"),
    ],
)
def test_an_option_for_another_kind_of_file_is_explained(capsys, command, message):
    table = pyarrow.table({"age": PEOPLE[:, 0], "emb": PEOPLE.tolist()})
    pyarrow.parquet.write_table(table, "people.parquet")
    assert (run("fit people.csv -k 2 -o model"), run(command)) == (0, 1)
    assert message in capsys.readouterr().err


def test_open_table_names_an_argument_of_the_wrong_kind():
    with pytest.raises(InputError, match="takes a path, not ndarray"):
        open_table(PEOPLE)
    with pytest.raises(InputError, match="like must be a table from open_table, not KMeans"):
        open_table("people.csv", like=KMeans())
