import gzip
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flashkm import open_table
from flashkm.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")

CLEAN = """\
customer_id,name,age,income,balance
1001,Ana,23,19500,-12.5
1007,"Müller, Jo",49,122681.5,1530.25
1002,Li,68,37003,88
1019,Sam,41,62714,-1204.75
1004,Zoë,38,51558.25,7.1
1035,Tom,25,21000,0
"""
VALUES = [
    [23, 19500, -12.5],
    [49, 122681.5, 1530.25],
    [68, 37003, 88],
    [41, 62714, -1204.75],
    [38, 51558.25, 7.1],
    [25, 21000, 0],
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "title": 'Customers, 2024\n"two\nlines"\n\n' + CLEAN,
    "padded title": "Exported,2024,,,\n,,,,\n" + CLEAN,
    "upper case": CLEAN.upper(),
    "spaces": CLEAN.replace('"Müller, Jo"', "Jo").replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "thousands": CLEAN.replace("19500", '"19,500"').replace("-1204.75", '"−$1,204.75"'),
    "a line break in a cell": CLEAN.replace("Müller, ", "Müller,\n"),
    "dates": CLEAN.replace("Ana", "04.03.2021").replace("Li", "1.12.20").replace("Sam", "9.9.2019"),
    "all at once": "\ufeffsep=;\r\nKunden\r\n\r\n"
    + EUROPEAN.upper()
    .replace("37003", "37.003 €")
    .replace("62714", "62\u00a0714")
    .replace("\n", "\r\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_table(path, **options).original

    return read


def values(table):
    return table.read(0, table.rows).tolist()


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(read, form):
    table = read(SAVED[form])
    assert values(table) == VALUES
    assert [name.lower() for name in table.columns] == ["age", "income", "balance"]
    assert table.id_column.lower() == "customer_id"


REFUSED = [
    (CLEAN.replace("37003", ""), "row 4 of .* has no value in column 'income'"),
    ("Title\n\n" + CLEAN.replace("Ana", '"A\nna"')
     .replace("\n1002", "\n \n\n1002").replace("88", "N/A"), "row 8 of .*'balance'"),
    (CLEAN.replace("37003", "37OO3"), "'income' .* '37OO3' in row 4, which is not a number"),
    (CLEAN.replace("37003", "inf"), "'inf' in row 4"),
    (CLEAN.replace("37003", "1e200"), r"row 4 .* past 1e\+100"),
    (CLEAN.replace("37003", '"3,5"'), "mixes decimal points .* and decimal commas"),
    (CLEAN.replace("37003", "$3").replace("21000", "€2"), "mixes the currencies"),
    (CLEAN.replace(",88", ",88,9"), "row 4 of .* has 6 cells between ',', not 5"),
    (CLEAN + ",Total,244,314456.75,\n", "row 8 .* no value"),
    (CLEAN + ",Total,244,1,1\n", "row 8 of .* holds the total"),
    ("a,b\n1.5,70 kg\n2.5,81 kg\n", "'70 kg' in row 2, which is not a number"),
    ('a,note\n1.5,"big\n2.5,small\n3.5,"odd"\n', "row 2 .* opens a quotation in column 'note'"),
    ("a;b\n1.234;5\n2.500;7\n", "'1.234' in row 2, .* give --decimal"),
    ('a,b\n"1,234",5\n"2,500",7\n', "'1,234' in row 2, .* give --decimal"),
    ("2019,2020\n5,7\n6,3\n", "cannot tell whether row 1 .* --header-row"),
    ("1.5,x\n2.5,3\n3.5,4\n", "cannot tell whether row 1"),
    ("a;b\n1,5;1 200 kr.\n2,5;3 400 kr.\n", "'1 200 kr.' in row 2"),
    ("a,a\n1.5,2\n2.5,7\n", "2 columns named 'a'"),
    ("a,b\n0123,5\n0456,7\n", "'a' .* may be an identifier, since its numbers have leading zeros"),
    ("who,b\n" + "".join(f"{n * n},0.5\n" for n in range(30)), "'who' .* may be an identifier"),
    ("id,name\n1,a\n2,b\n", r"no column to cluster. Left out: id \(an identifier\), name \(text\)"),
    (CLEAN.encode("cp1252"), "not UTF-8"),
    (b"a,b\n" + b"1.5,x\n" * 9000 + b"2,\xe9\n", "not UTF-8"),
    (b"a,b\n" + b"1.5,x\n" * 9000 + b"2,\xe9,3\n", "not UTF-8"),
    (CLEAN.encode("utf-16"), "not UTF-8"),
    ("", "no rows of numbers"),
    (HEADER, "no rows of numbers"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_message_names_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b\n1.234;5\n2.500;7\n", {"decimal": ","}, [[1234, 5], [2500, 7]]),
        ("a;b\n1.234;5\n2.500;7\n", {"decimal": "."}, [[1.234, 5], [2.5, 7]]),
        ("a;b\n1.234;5,5\n2.500;7\n", {}, [[1234, 5.5], [2500, 7]]),
        ("a,b\n1.234,5%\n2.500,+1e1\n", {}, [[1.234, 0.05], [2.5, 10]]),
        ("x\n1,5\n2,25\n", {}, [[1.5], [2.25]]),
        ("Customers, March\n\nx,y\n1.5,–2\n2.5,3\n", {}, [[1.5, -2], [2.5, 3]]),
        ("x,y\n1,5\n2,25\n", {}, [[1, 5], [2, 25]]),
        ("0.5,2\n1.5,3\n", {}, [[0.5, 2], [1.5, 3]]),
        (",0,1,2\n0,.5,2,3\n1,1.5,3,4\n", {"exclude": ["column 1"]}, [[0.5, 2, 3], [1.5, 3, 4]]),
        ("2019,2020\n5,7\n6,3\n", {"header_row": 1}, [[5, 7], [6, 3]]),
        ("2019,2020\n5,7\n", {"header_row": 0}, [[2019, 2020], [5, 7]]),
        ("id,Net Sum\n4,2\n9,3\n", {"columns": ["net_sum", "ID"]}, [[2, 4], [3, 9]]),
        ("a,b\n1,NA\n2,4\n,\n3,6\n", {"missing": "drop"}, [[2, 4], [3, 6]]),
        ("a,b\n1,NA\n2,4\n,\n3,6\n", {"missing": "mean"}, [[1, 5], [2, 4], [3, 6]]),
    ],
)
def test_options_and_edges(read, text, options, expected):
    assert values(read(text, **options)) == expected


def test_identifiers_are_left_out_and_measurements_are_not(read):
    rng = np.random.default_rng(0)
    columns = {
        "": np.arange(30),
        "member": rng.permutation(30) + 500,
        "STOREID": rng.integers(0, 4, 30),
        "Zip Code": rng.integers(10000, 10009, 30),
        "OrderNo": rng.permutation(9999)[:30],
        "paid": rng.permutation(9999)[:30],
        "number of children": rng.integers(0, 4, 30),
        "air quality index": rng.integers(0, 9, 30),
    }
    lines = [columns, *zip(*columns.values(), strict=True)]
    with pytest.warns(UserWarning, match=r"left out column 1 \(an identifier\), member"):
        table = read("\n".join(",".join(map(str, line)) for line in lines))
    assert table.columns == list(columns)[5:]
    assert {reason for _, reason in table.left_out} == {"an identifier"}


def test_late_rows_decide_too(read):
    body = "a;b\n" + "1.250;some words that fill a batch\n \n" * 40_000
    table = read(body + "2,5;x\n")
    assert (table.rows, table.read(0, 1)[0, 0]) == (40_001, 1250)
    assert table.locate(40_000).startswith("row 80002 of")
    with pytest.raises(InputError, match="'oops' in row 80002"):
        read(body + "oops;x\n")


def test_compressed_text(tmp_path):
    (tmp_path / "t.tsv.gz").write_bytes(gzip.compress(SAVED["tabs"].encode()))
    assert values(open_table(tmp_path / "t.tsv.gz").original) == VALUES


def test_a_folder_of_parquet_files(tmp_path):
    age, income, balance = zip(*VALUES, strict=True)
    table = pa.table(
        {
            "user_id": np.arange(6) * 3 + 2**60,
            "age": pa.array(age, pa.int8()),
            "income": [Decimal(str(value)) for value in income],
            "balance": list(map(str, balance)),
            "joined": np.arange(6).astype("datetime64[D]"),
            "tags": [["a"]] * 6,
        }
    )
    pq.write_table(table[:4], tmp_path / "part-2.parquet")
    pq.write_table(table[4:], tmp_path / "part-10.parquet")
    opened = open_table(tmp_path).original
    assert values(opened) == VALUES
    assert [name for name, _ in opened.left_out] == ["user_id", "joined", "tags"]
    assert opened.row_names([5]) == {5: str(2**60 + 15)}
