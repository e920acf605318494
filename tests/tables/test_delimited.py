import csv
import gzip

import numpy as np
import pytest

from uqflax.errors import InputError
from uqflax.tables.reader import Reading, read_table
from uqflax.tables.table import encode_numbers

CLEAN = "a,b,y\n1.5,-2,30\n2.25,4,31\n0.5,7,29\n"
VALUES = [[1.5, -2, 30], [2.25, 4, 31], [0.5, 7, 29]]
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Reading(**options))

    return read


def numbers(table):
    return encode_numbers(table, table.names).tolist()


SAME_AS_CLEAN = {
    "crlf": (CLEAN.replace("\n", "\r\n"), 2),
    "cr": (CLEAN.replace("\n", "\r"), 2),
    "no final newline": (CLEAN.strip(), 2),
    "bom": (CLEAN.encode("utf-8-sig"), 2),
    "utf-16": (CLEAN.encode("utf-16"), 2),
    "tabs": (CLEAN.replace(",", "\t"), 2),
    "pipes": (CLEAN.replace(",", " | "), 2),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), 2),
    "quoted decimal commas": ('a,b,y\n"1,5",-2,30\n"2,25",4,31\n"0,5",7,29\n', 2),
    "spaces before quotes": ('"a", "b", "y"\n' + BODY.replace(",", ", "), 2),
    "aligned": ("   a   b   y\n 1.5  -2  30\n2.25   4  31\n 0.5   7  29\n", 2),
    "savetxt": ("# made by simulation\n# a b y\n" + BODY.replace(",", " "), 3),
    "savetxt units": ("# a b y\n# [m] [s] [-]\n" + BODY.replace(",", " "), 3),
    "savetxt commas": ("# " + CLEAN, 2),
    "comments": ("# one, two, three\n" + CLEAN + "# the end\n", 3),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";"), 3),
    "title": ("Results of run 7\n\n" + CLEAN, 4),
    "padded title": ("Results,,\nExported,2024,\n" + CLEAN, 4),
    "group names": ("in,in,out\n" + CLEAN, 3),
    "units": (f"{HEADER}\nm,s,kg\n{BODY}", 3),
    "dashes for units": (f"{HEADER}\n-,-,-\n{BODY}", 3),
    "totals": (CLEAN + "Total,9,90\n", 2),
    "trailing delimiters": (CLEAN.replace("\n", ",\n"), 2),
    "trailing delimiters in rows": (HEADER + "\n" + BODY.replace("\n", ",\n"), 2),
    "trailing delimiter in header": (f"{HEADER},\n{BODY}", 2),
    "empty rows": (CLEAN + ",,\n \n\n", 2),
    "other spellings": ("a,b,y\n+1.5,−2,3.0D+01\n225e-2,4.,31\n.5,07,29\n", 2),
}


@pytest.mark.parametrize(("content", "first_line"), SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_reads_like_the_clean_file(read, content, first_line):
    table = read(content)
    assert table.names == ("a", "b", "y")
    assert numbers(table) == VALUES
    assert table.lines.tolist() == [first_line, first_line + 1, first_line + 2]


REFUSED = {
    "empty": ("\n", "is empty"),
    "header only": ("a,b\n", "0 rows"),
    "no header": (BODY, "--header_row=0"),
    "comment is no header": ("# three columns follow below\n" + BODY, "--header_row=0"),
    "short row": (CLEAN + "1,2\n" + BODY, "Line 5 has 2 cell"),
    "long row": (CLEAN + "1,2,3,4\n" + BODY, "Line 5 has 4 cell"),
    "short header": ("a,b\n" + BODY, "Line 2 has 3 cell"),
    "short commented header": ("# a b\n" + BODY.replace(",", " "), "Line 2 has 3 cell"),
    "duplicate names": ("a,a ,y\n" + BODY, "2 columns are called 'a'"),
    "open quote": ('a,b,c\n1,2,x\n1,2,x\n3,4,"oops\n5,6,z\n', "line 4"),
    "ditto marks": ('a,b,c\n1,2,x\n3,4,"\n5,6,"\n7,8,z\n', "line 3"),
    "thousands or decimals": ("a;y\n1.234;5\n987;6\n", "Line 2 has '1.234'.*--decimal"),
    "sums": ("a,y\n" + "1,2\n" * 30 + "30,60\n", "Line 32 holds the totals"),
    "binary": (bytes(range(256)) * 9, "--encoding"),
    "utf-16 without its mark": (CLEAN.encode("utf-16-le"), "--encoding=utf-16-le"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_refuses_in_one_line(read, content, message):
    with pytest.raises(InputError, match=message) as error:
        read(content)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_accents_survive(read, encoding):
    table = read("température (°C),lieu\n1.5,Orléans\n2,Nîmes\n".encode(encoding))
    assert table.names == ("température (°C)", "lieu")
    assert table.frame["lieu"].tolist() == ["Orléans", "Nîmes"]


def test_options_override_guesses(read):
    content = "один\nа:б\n1.234:2,5\n".encode("cp1251")
    table = read(content, delimiter=":", decimal=",", encoding="cp1251", header_row=2)
    assert (table.names, numbers(table)) == (("а", "б"), [[1234, 2.5]])


def test_no_header_loses_no_row(read):
    table = read(BODY, header_row=0)
    assert (table.names, numbers(table)) == (("x0", "x1", "x2"), VALUES)


def test_gzip_and_capitals(read):
    assert numbers(read(gzip.compress(CLEAN.encode()), "DATA.CSV.GZ")) == VALUES


def test_one_column_and_one_row(read):
    assert numbers(read("Body mass\n1.5\n2\n3\n")) == [[1.5], [2], [3]]
    assert numbers(read("a,b\n1,2\n")) == [[1, 2]]


def test_names_that_look_like_data(read):
    assert read("400,410,420,y\n1,2,3,4\n5,6,7,8\n").names == ("400", "410", "420", "y")
    assert read("site,Na\nA,1\nB,2\n").names == ("site", "Na")
    assert read("#,a,y\n1,5,6\n2,7,8\n").names == ("#", "a", "y")


def test_row_names_of_write_table(read):
    table = read('"a" "b c"\n"1" 5 6\n"2" 7 8\n')
    assert (table.names, numbers(table)) == (("Unnamed: 0", "a", "b c"), [[1, 5, 6], [2, 7, 8]])


def test_rows_that_only_look_skippable_are_kept(read):
    assert len(read("a,y\n#N/A,1\n2,3\n#N/A,4\n5,6\n")) == 4
    assert len(read("colour,y\n#ff0000,1\n#00ff00,3\n")) == 2
    assert len(read("kind,y\ntotal,1\npartial,3\ntotal,4\n")) == 3
    assert len(read("site,y\nA,n.d.\nB,n.d.\nA,1\nB,2\nA,3\nB,4\n")) == 6


def test_lines_count_everything_that_is_skipped(read):
    table = read('a,text\n1,"two\nlines"\n\n# so, so, so\n2,x\n# 3,y\n4,z\n')
    assert table.lines.tolist() == [2, 6, 8]
    assert table.notes == (
        "Skipped 2 comment line(s), from line 5.",
        "Skipped 1 blank line(s), from line 4.",
    )


def test_thousands_are_never_guessed(read):
    quoted = 'a,y\n"1,234",1\n"12,345.5",2.5\n'
    with pytest.raises(InputError, match=r"line 2, has '1,234'.*--decimal"):
        numbers(read(quoted))
    assert numbers(read(quoted, decimal=".")) == [[1234, 1], [12345.5, 2.5]]
    with pytest.raises(InputError, match=r"line 3, has '1\.046'.*thousands"):
        numbers(read("a,y\n955,1\n1.046,2\n987,3\n1.174,4\n"))


@pytest.mark.parametrize("gap", " \u00a0\u202f'’")
@pytest.mark.parametrize("mark", ".,")
def test_thousands_parted_by_spaces_or_apostrophes_are_read(read, gap, mark):
    text = "a;y\n1_943.3;1.5\n-12_345_678;2\n5;3\n".replace("_", gap).replace(".", mark)
    assert numbers(read(text)) == [[1943.3, 1.5], [-12345678, 2], [5, 3]]


def test_cells_are_kept_as_written(read):
    table = read("id,big,y\n007,1234567890123456789,-200\n008,,1.50\n", missing=("-200",))
    assert table.frame.to_csv(index=False, lineterminator="\n") == (
        "id,big,y\n007,1234567890123456789,-200\n008,,1.50\n"
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_tables_round_trip_exactly(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, width = rng.integers(1, 40), rng.integers(1, 5)
    values = rng.normal(size=(rows, width)) * 10.0 ** rng.integers(-20, 20, width)
    words = rng.choice(["plain", "a, b", "x;y", 'say "hi"', "é ü", "it's"], rows)
    delimiter = rng.choice(list(",;\t| "))
    decimal = rng.choice(list(".,"))
    path = tmp_path / "random.txt"
    with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"])) as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["word", *(f"c{i}" for i in range(width))])
        for word, row in zip(words, values.tolist(), strict=True):
            writer.writerow([word, *(repr(value).replace(".", decimal) for value in row)])
    table = read_table(path)
    assert table.frame["word"].tolist() == words.tolist()
    np.testing.assert_array_equal(encode_numbers(table, table.names[1:]), values)


def test_symbols_in_utf8_are_not_taken_for_cp1252(read):
    assert read("M☉,R☉,σ\n1,−2,3\n").names == ("M☉", "R☉", "σ")


def test_decimal_commas_in_one_column_are_not_taken_for_row_names(read):
    with pytest.raises(InputError, match="--delimiter"):
        read("x\n1,5\n2,5\n3,5\n")
