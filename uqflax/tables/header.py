"""Find the header and the first data row among the opening records of a text file."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from uqflax.errors import InputError
from uqflax.tables.names import listing
from uqflax.tables.notation import MISSING_NUMBERS, NUMBER_LIKE

# "#N/A" and its kin are spreadsheet errors: a row that starts with one is data.
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|```)")


class Record(NamedTuple):
    """One row of a file, whether a title, a header or data."""

    line: int  # where it starts, from 1
    last_line: int  # later than `line` if a quoted cell holds a line break
    cells: list[str]
    is_quoted: bool  # its first cell

    @property
    def commented(self) -> bool:
        return bool(COMMENT.match(self.cells[0]))


class Header(NamedTuple):
    names: list[str]  # one per cell of a data row; blank where the header gives none
    first_line: int  # of the data
    notes: list[str]


def find_header(records: list[Record], delimiter: str, header_row: int | None) -> Header:
    """From the first records of a file that are not blank. `header_row` overrides the guess."""
    rows = [record for record in records if record.line > (header_row or 0)]
    rows = [record for record in rows if not record.commented] or rows
    if not rows:
        raise InputError("There are no rows of data. Check the file and --header_row.")
    # Titles come first, so the later rows settle the width and which columns hold numbers.
    later = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in reversed(later)).most_common(1)[0][0]
    body = [row.cells for row in later if len(row.cells) == width]
    numeric = [i for i, cells in enumerate(zip(*body, strict=True)) if _mostly_numbers(cells)]
    if header_row == 0:
        names = [f"x{i}" for i in range(width)]
        return Header(names, 1, [f"No header: the columns are called {listing(names, 3)}."])

    if header_row is None:
        header = _guess_header(records, width, numeric)
    else:
        header = next((record for record in records if record.line == header_row), None)
    if header is None:
        raise InputError(
            f"Found no header for the {width} columns of line {rows[0].line}. Give its line as "
            "--header_row, or pass --header_row=0 to call them x0, x1, ..."
        )
    notes = [] if header is records[0] else [f"Skipped the lines above line {header.line}."]
    first_line = header.last_line + 1
    below = [row for row in rows if row.line >= first_line]
    for is_skipped in (lambda row: _is_units(row, body, numeric), _counts_columns):
        if below and is_skipped(below[0]):
            notes.append(f"Skipped line {below[0].line} as units: {listing(below[0].cells, 6)}.")
            first_line = below.pop(0).last_line + 1
    names = _fit_names(header, body)
    if len(names) == width - 1 and below and _has_row_names(below, numeric, delimiter):
        names = ["", *names]
        notes.append("The header is one name short, so the first column is taken as row names.")
    return Header(names, first_line, notes)


def _has_row_names(rows: list[Record], numeric: list[int], delimiter: str) -> bool:
    """Whether the first column is the one that lacks a name, as R's write.table leaves it."""
    has_points = any("." in cell for row in rows for cell in row.cells[1:])
    if delimiter == "," and not (has_points or rows[0].is_quoted):
        return False  # The extra comma may be a decimal mark.
    first = [row.cells[0] for row in rows]
    is_distinct = len(set(first)) == len(first)
    if 0 in numeric:
        return is_distinct and all(map(str.isdigit, first))
    return is_distinct or len(numeric) == len(rows[0].cells) - 1


def _guess_header(records: list[Record], width: int, numeric: list[int]) -> Record | None:
    """The row of words above the first row of numbers."""
    plain = [record for record in records if not record.commented] or records
    full = [record for record in plain if len(record.cells) == width]
    filled = [record for record in full if all(record.cells[1:])]  # Row names have no heading.
    if not numeric:
        return (filled or plain)[0]
    start = next((r for r in full if _share(_is_number, r.cells, numeric) > 0.5), full[-1])
    above = [record for record in records if record.line < start.line]
    worded = [r for r in above if _share(_is_word, _uncomment(r, width), numeric) > 0.5]
    if rows := [r for r in worded if not r.commented and abs(len(r.cells) - width) <= 1]:
        return _top_of_header(rows)
    if comments := [r for r in worded if len(_uncomment(r, width)) == width]:
        # Any comment may have as many words as there are columns, so take the last but units.
        named = [r for r in comments if not all(cell[:1] in "[(-" for cell in _uncomment(r, 0))]
        return (named or comments)[-1]
    if _share(_is_word, start.cells, numeric):  # Most names are numbers, such as wavelengths.
        return start
    return next((record for record in filled if record.line < start.line), None)


def _top_of_header(rows: list[Record]) -> Record:
    """Climb from the lowest row of words, past units, until what is above is only a title."""
    header = rows[-1]
    for row in reversed(rows[:-1]):
        names = [cell for cell in row.cells if cell]
        is_adjacent = row.last_line + 1 == header.line
        if is_adjacent and len(set(names)) == len(names) >= sum(map(bool, header.cells)):
            header = row
    return header


def _is_units(record: Record, body: list[list[str]], numeric: list[int]) -> bool:
    """Whether a row has words over columns of numbers, and nothing that the data has."""
    cells = record.cells
    if set(cells) <= {"", "-"}:
        return True
    words = [cells[i] for i in numeric if i < len(cells) and _is_word(cells[i])]
    others = [row for row in body if row is not cells]
    recurs = any(a == b and _is_word(a) for row in others for a, b in zip(cells, row, strict=False))
    is_marked = len(set(words)) > 1 or any(word[0] in "[(" for word in words)
    return is_marked and not recurs and not any(map(_is_number, cells))


def _counts_columns(record: Record) -> bool:
    """Journals put (1), (2), (3), ... under the names. These are no negative numbers."""
    return len(record.cells) > 1 and all(c == f"({i})" for i, c in enumerate(record.cells, 1))


def _fit_names(header: Record, body: list[list[str]]) -> list[str]:
    """The header's names, lined up with the cells of a data row."""
    width = len(body[0])
    # A lone # heads a column only if that column counts.
    names = _uncomment(header, width if all(cells[0].isdigit() for cells in body) else 0)
    if len(names) == width - 1 and not any(cells[-1] for cells in body):
        return [*names, ""]  # Data rows end with a delimiter.
    return names[:width] if not any(names[width:]) else names


def _uncomment(record: Record, width: int) -> list[str]:
    """The cells without the comment mark, unless a lone # is needed to make up the width."""
    first, *rest = record.cells
    if not record.commented or (first == "#" and len(record.cells) == width):
        return record.cells
    name = first.lstrip("# ")
    return [name, *rest] if name else rest


def _is_number(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell))


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_NUMBERS and not _is_number(cell)


def _mostly_numbers(cells: tuple[str, ...]) -> bool:
    return sum(map(_is_number, cells)) >= max(sum(map(_is_word, cells)), 1)


def _share(test: Callable[[str], bool], cells: list[str], columns: list[int]) -> float:
    chosen = [cells[i] for i in columns if i < len(cells)]
    return sum(map(test, chosen)) / max(len(chosen), 1)
