"""Workbooks, other programs' habits, and files that are too large."""

import datetime
import gzip
import io
import zipfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import xlsxwriter

from uqflax.errors import InputError
from uqflax.tables import reader
from uqflax.tables.notation import escaped
from uqflax.tables.reader import Reading, read_table
from uqflax.tables.table import encode_numbers


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "a.csv", Reading(**options))

    return read


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return path


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_sheet_is_read_like_a_text_file(tmp_path, decimal):
    day = datetime.date(2024, 2, 1)
    rows = [["Results"], [], ["mass\n(kg)", "y", "day"], [0.123456789, 2, day], [1.234, None, day]]
    path = workbook(
        tmp_path / "a.xlsx", about=[["Our runs"]], runs=[*rows, ["Total", 2]], more=[["z"], [1]]
    )
    table = read_table(path, Reading(decimal=decimal))
    assert table.names == ("mass (kg)", "y", "day")
    values = encode_numbers(table, table.names[:2])
    np.testing.assert_array_equal(values, [[0.123456789, 2], [1.234, np.nan]])
    assert (table.frame["day"][0], table.where(1)) == ("2024-02-01", "row 5")
    assert "'runs', not 'about', 'more'" in table.notes[0]
    assert read_table(f"{path}:More").names == ("z",)
    with pytest.raises(InputError, match="no sheet 'rums'"):
        read_table(f"{path}:rums")


def test_a_sheet_with_a_far_cell_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 1)
    with pytest.raises(InputError, match="limit"):
        read_table(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        '"a" "b"\n"Mazda RX4" 5 6\n"Valiant" 7 8\n',
        '"a","b"\n"12",5,6\n"3",7,8\n',
        "a\tb\n12\t5\t6\n3\t7\t8\n",
        ";;; made in Lisp\n\na,b\n\nGRASS,5.0,6\nGRASS,7.0,8\n",
    ],
)
def test_row_names_have_no_heading(read, text):
    table = read(text)
    assert table.names == ("Unnamed: 0", "a", "b")
    assert encode_numbers(table, ["a", "b"]).tolist() == [[5, 6], [7, 8]]


def test_decimal_commas_after_labels_are_not_taken_for_row_names(read):
    with pytest.raises(InputError, match="3 cell"):
        read("site,y\nA,1,5\nB,2,5\nC,3,5\n")


@pytest.mark.parametrize(
    ("text", "decimal"),
    [
        ("a,y\n(1234.5),2\n3,(.5)\n", None),
        ("a;y\n(1 234,5);2\n3;(0,5)\n", None),
        ('a,y\n"(1,234.5)",2\n3,(0.5)\n', "."),
        ("a,y\nkg,m\n(1),(2)\n-1234.5,2\n3,-0.5\n", None),
    ],
)
def test_brackets_are_negatives_but_for_column_numbers(read, text, decimal):
    table = read(text, decimal=decimal)
    assert encode_numbers(table, ["a", "y"]).tolist() == [[-1234.5, 2], [3, -0.5]]
    assert table.notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["T (°C)", "½×µm", "€", "Å"])
def test_short_headers_of_symbols_are_decoded(read, name, encoding):
    assert read(f"{name},y\n1,2\n", encoding).names == (name, "y")


def test_a_nul_is_refused_by_its_line(read):
    with pytest.raises(InputError, match="Line 3 has a NUL"):
        read("kind,y\np,1\nq,2\0\n")


def test_escaped_text_is_read_back(read):
    frame = pd.DataFrame({"=SUM(A1)": ["1", "-2"], "kind": ["@home", "'+ve"]})
    table = read(escaped(frame).to_csv(index=False))
    assert table.frame.to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize(
    ("head", "size", "message"),
    [
        ("a,b\n1,", reader.MAX_LINE, "Line 2 is longer than the limit"),
        ("a,b\n1,", 200_000, "Line 2 has a cell of more than"),
        ("a,", 1001, "over the limit of 1,000"),
    ],
)
def test_long_lines_cells_and_names_are_refused(read, head, size, message):
    with pytest.raises(InputError, match=message):
        read(head + "x" * size + "\n1,2\n3,4\n")


def test_a_long_word_is_read(read):
    word = "a." * 20_000 + "!§"
    assert read(f"kind,y\np,1\n{word},2\n").frame["kind"].tolist() == ["p", word]


def test_text_and_sheets_that_unpack_past_memory_are_refused(tmp_path, monkeypatch):
    zeros = np.zeros(100_000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a\n" + b"0\n" * len(zeros)))
    workbook(tmp_path / "a.xlsx", runs=[[0] * 50] * 200)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100_000))
    monkeypatch.setattr(reader, "BLOCK", 50_000)
    for name in ("a.csv.gz", "a.xlsx"):
        with pytest.raises(InputError, match="memory holds"):
            read_table(tmp_path / name)


@pytest.mark.parametrize("rows", [100, 10**15])
def test_an_array_that_claims_more_than_it_holds_is_refused(tmp_path, rows):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (rows,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("a.npy", header.getvalue())
    with pytest.raises(InputError, match="claims more"):
        read_table(tmp_path / "a.npz")
