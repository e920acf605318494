"""The text of a CSV, TSV or whitespace-separated file as a table that knows each row's line.

CleverCSV finds the delimiter and Arrow splits the cells. The rest deals with what surrounds the
data in a file that people have edited: comments, blank lines and totals.
"""

import csv
import dataclasses
import itertools
import re

import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from uqflax.errors import InputError
from uqflax.tables.header import COMMENT, Header, Record, find_header
from uqflax.tables.notation import NUMBER_LIKE, Notation, unescaped
from uqflax.tables.table import Table

SAMPLE_LINES = 1000  # for the header and the decimal mark
SNIFF_LINES, SNIFF_CHARACTERS = 50, 100_000  # for the delimiter, which costs far more to guess
LONG_WORD = re.compile(r'([^\s,;|"]{32})[^\s,;|"]+')  # The sniffer's time grows as its square.
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
STATISTIC = re.compile(r"(mean|average|avg|median|sd|std|stdev|min|max|count):?", re.IGNORECASE)
ENOUGH_ROWS = 20  # in fewer, a lone "average" may well be a category


def read_delimited(
    text: str, notation: Notation, delimiter: str | None, header_row: int | None
) -> Table:
    """Whatever is None is guessed, and so is the decimal mark unless `notation.grouped`."""
    text, sample_lines = _normalised(text), SAMPLE_LINES + (header_row or 0)
    delimiter = _choose_delimiter(_first_lines(text, sample_lines), delimiter, header_row)
    text = _remove_padding(re.sub(r'\A"?sep=.*', "", text, count=1), delimiter)
    records = _records(_first_lines(text, sample_lines), delimiter)
    header = find_header(records, delimiter, header_row)
    sample = [record for record in records if record.line >= header.first_line]
    if not notation.grouped:
        notation = dataclasses.replace(notation, decimal=_guess_decimal(sample, delimiter))

    frame, lines, skipped = _without_empty_rows(*_read_cells(text, delimiter, header))
    names = pd.Series(header.names, dtype="string")
    if re.search("'[-+=@\t\n]", text):  # as `predict` keeps a spreadsheet from running text
        frame, names = frame.apply(unescaped), unescaped(names)
    # A delimiter at the end of each line leaves a column with no name and no values.
    is_used = [bool(name) or any(map(str.strip, frame[i])) for i, name in enumerate(names)]
    table = Table.from_frame(frame.set_axis(names, axis=1).loc[:, is_used], notation)
    notes = (*header.notes, *skipped, *_bracket_notes(sample))
    table = table.replace(lines=lines, notes=notes, delimiter=delimiter, written=table.names)
    return _without_totals(table)


def _normalised(text: str) -> str:
    """With one kind of line end, and no mark at the start or end of the file."""
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InputError(
            f"Line {line} has a NUL character. Remove it, or name the encoding, "
            "as in --encoding=utf-16-le."
        )
    if not text or text.isspace():
        raise InputError("The file is empty. Export it again.")
    return text


def _first_lines(text: str, count: int) -> list[str]:
    return text.split("\n", count)[:count]


def _choose_delimiter(lines: list[str], given: str | None, header_row: int | None) -> str:
    if given is not None:
        delimiter = DELIMITER_NAMES.get(given, given)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
            raise InputError(f"--delimiter must be one character, tab or space, not {delimiter!r}.")
        return delimiter
    if declared := re.match(r'"?sep=([,;|\t])', lines[0]):  # Excel's hint
        return declared[1]
    lines = lines[max((header_row or 0) - 1, 0) :]
    rows = [line.strip(" ") for line in lines if line.strip() and not COMMENT.match(line)]
    sample = "\n".join(rows[:SNIFF_LINES])[:SNIFF_CHARACTERS]
    sample = re.sub(" ?([,;|\t]) ?", r"\1", re.sub(" +", " ", sample))  # Padding is no delimiter.
    sample = LONG_WORD.sub(r"\1", sample)
    dialect = clevercsv.Sniffer().sniff(sample or ",", delimiters=[",", ";", "\t", "|", " "])
    if dialect is None:
        raise InputError("Cannot tell what separates the cells. Pass --delimiter.")
    if dialect.delimiter == " " and " " not in sample.split("\n", 1)[-1]:
        return ","  # One column, with a space in its name.
    return dialect.delimiter or ","


def _remove_padding(text: str, delimiter: str) -> str:
    """Remove the spaces that align columns, or that would hide an opening quote."""
    if delimiter == " ":
        return "\n".join(" ".join(line.split()) for line in text.split("\n"))
    if f'{delimiter} "' not in text:
        return text
    quoted_cell = rf'(^|{re.escape(delimiter)}) *("(?:[^"]|"")*")'
    return re.sub(quoted_cell, r"\1\2", text, flags=re.MULTILINE)


def _records(lines: list[str], delimiter: str) -> list[Record]:
    reader = csv.reader(lines, delimiter=delimiter)
    records, line = [], 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                records.append(Record(line, reader.line_num, cells, lines[line - 1][:1] == '"'))
            line = reader.line_num + 1
    except csv.Error:  # One cell ran on past the module's limit.
        if reader.line_num > line:
            raise _open_quote(line) from None
        limit = csv.field_size_limit()
        raise InputError(
            f"Line {line} has a cell of more than {limit:,} characters. Shorten or remove it."
        ) from None
    return records


def _guess_decimal(records: list[Record], delimiter: str) -> str:
    """The mark that most decimals use. Cells such as 1,234 and 1.234 prove nothing."""
    cells = itertools.chain.from_iterable(record.cells for record in records)
    marked = [m for c in cells if (m := re.fullmatch(r"[-+−(]?\d*([.,])\d+([eE][-+]?\d+)?\)?", c))]
    proven = [m[1] for m in marked if not re.fullmatch(r"[-+−(]?[1-9]\d{0,2}[.,]\d{3}\)?", m[0])]
    if marked and not proven and delimiter == ";":
        line = next(record.line for record in records if marked[0][0] in record.cells)
        raise InputError(
            f"Line {line} has {marked[0][0]!r}, which may be a decimal or thousands. "
            "Name the decimal mark with --decimal=. or --decimal=,"
        )
    return "," if proven.count(",") > proven.count(".") else "."


def _bracket_notes(records: list[Record]) -> list[str]:
    cells = ((r.line, cell) for r in records for cell in r.cells if cell.startswith("("))
    found = (pair for pair in cells if NUMBER_LIKE.fullmatch(pair[1]))
    return [
        f"Numbers in brackets, such as {cell[:60]!r} on line {line}, are taken as negative."
        for line, cell in itertools.islice(found, 1)
    ]


def _read_cells(
    text: str, delimiter: str, header: Header
) -> tuple[list[pa.Array], np.ndarray, list[int]]:
    """The columns as text, each row's line, and the lines of comments that fit no row."""
    width = len(header.names)
    skipped = header.first_line - 1
    body = "".join(text.split("\n", skipped)[skipped:]).encode() + b"\n"
    misfits: list[pyarrow.csv.InvalidRow] = []

    def skip_misfit(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    keys = [str(i) for i in range(width)]
    columns = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=1 << 26),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_misfit,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
    ).columns

    # A record takes one line, and one more for each line break inside its quotes.
    fits = np.ones(len(columns[0]) + len(misfits), bool)
    fits[[row.number - 1 for row in misfits]] = False
    heights = np.ones(len(fits), int)
    if len(fits) != body.count(b"\n"):
        heights[fits] += sum(np.asarray(pc.count_substring(cells, "\n")) for cells in columns)
        heights[~fits] += np.array([row.text.count("\n") for row in misfits], int)
    lines = header.first_line + np.cumsum(heights) - heights

    comments = []
    for row, line in zip(misfits, lines[~fits], strict=True):
        if "\n" in row.text:
            raise _open_quote(line)
        if COMMENT.match(row.text):
            comments.append(line)
        elif row.text.replace(delimiter, "").strip():
            raise InputError(
                f"Line {line} has {row.actual_columns} cell(s) where {width} are expected: "
                f"{row.text[:60]!r}. Mend the line, or check --delimiter and --header_row."
            )
    lines, heights = lines[fits], heights[fits]
    for row in np.flatnonzero(heights > 1):
        inner_lines = [part for cells in columns for part in cells[row].as_py().split("\n")[1:]]
        if any(part.count(delimiter) == width - 1 for part in inner_lines):  # Swallowed rows.
            raise _open_quote(lines[row])
    return columns, lines, comments


def _open_quote(line: int) -> InputError:
    return InputError(
        f'A quote (") opened on line {line} runs into later rows. Close or remove it.'
    )


def _without_empty_rows(
    columns: list[pa.Array], lines: np.ndarray, comments: list[int]
) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
    """Drop blank rows and comments, with a note for those that interrupt the data."""
    is_comment = np.asarray(pc.match_substring_regex(columns[0], r"^\s*(#+( |$)|```)"))
    is_blank = np.ones(len(lines), bool)
    for cells in columns:
        if is_blank.any():
            is_blank &= np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), ""))
    keep = ~is_comment & ~is_blank
    skipped = {
        "comment": [*comments, *lines[is_comment]],
        "blank": list(lines[is_blank & (lines < lines[keep].max(initial=0))]),
    }
    notes = [
        f"Skipped {len(at)} {kind} line(s), from line {min(at)}."
        for kind, at in skipped.items()
        if at
    ]
    kept = {i: pd.arrays.ArrowStringArray(cells.filter(keep)) for i, cells in enumerate(columns)}
    return pd.DataFrame(kept), lines[keep], notes


def _without_totals(table: Table) -> Table:
    """Skip the last rows if they are labelled as totals, and refuse totals that are not."""
    rows = len(table) - _count_summary_rows(table.frame)
    frame, lines = table.frame[:rows], table.lines[:rows]
    if _ends_with_sums(frame, table.notation):
        raise InputError(f"Line {lines[-1]} holds the totals of the rows above. Delete it.")
    notes = (f"Skipped line {n}, which sums up the rows above it." for n in table.lines[rows:])
    return table.replace(frame=frame, lines=lines, notes=(*table.notes, *notes))


def _count_summary_rows(frame: pd.DataFrame) -> int:
    """How many of the last rows open with a word, such as Total, that no other row has there."""
    for count, row in enumerate(range(len(frame) - 1, 0, -1)):
        # The first cell that is filled.
        name, cell = max(frame.iloc[row].items(), key=lambda item: bool(item[1].strip()))
        word = cell.strip()
        is_summary = TOTAL.fullmatch(word) or (row >= ENOUGH_ROWS and STATISTIC.fullmatch(word))
        if not is_summary or (frame[name] == cell).sum() > 1:
            return count
    return 0


def _ends_with_sums(frame: pd.DataFrame, notation: Notation) -> bool:
    """Whether the last row, whatever its label, holds the sums of two columns or more."""
    if len(frame) <= ENOUGH_ROWS:
        return False
    last, _ = notation.numbers(frame.iloc[-1])
    # A sum outgrows its terms, so the opening rows rule out most columns without reading them.
    opening = np.array([notation.numbers(frame.iloc[row]).values for row in range(3)])
    suspects = frame.columns[np.abs(last) > np.nansum(np.abs(opening), axis=0)]
    sums = 0
    for name in suspects:
        values, _ = notation.numbers(frame[name])
        terms = np.nan_to_num(values[:-1], posinf=0, neginf=0)
        if np.count_nonzero(terms) > 5 and np.isclose(terms.sum(), values[-1], rtol=1e-4, atol=0):
            sums += 1
    return sums >= 2
