"""A sheet of an Excel workbook as CSV text, so that titles, units and totals are met alike."""

import csv
import io
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from uqflax.data.limits import require_memory, require_memory_for_zip
from uqflax.data.names import listing, match, suggest
from uqflax.errors import InputError

CELL_BYTES = 64  # for the library's grid and Python's lists, even where a cell is empty


def read_sheet(path: Path, name: str | None, decimal: str) -> tuple[str, list[str]]:
    """A line for each row of the named sheet, or of the first with a table; and notes."""
    require_memory_for_zip(path)
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheet, notes = _choose(book, name)
            require_memory(CELL_BYTES * (sheet.total_height + 1) * (sheet.total_width + 1))
            rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError as error:
        raise InputError(f"Cannot read the workbook ({error}). Save it as CSV.") from None
    text, left = io.StringIO(), sheet.start[1]
    cells = ([_as_typed(cell, decimal) for cell in row[left:]] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue(), notes


def _choose(book: CalamineWorkbook, name: str | None) -> tuple[Any, list[str]]:
    names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if name is not None:
        if (found := match(name, book.sheet_names)) is None:
            raise InputError(f"There is no sheet {name!r}. {suggest(name, book.sheet_names)}")
        names = [found]
    sheets = []
    for title in names:
        sheet = book.get_sheet_by_name(title, load_merged_cells=False)
        sheets += [sheet] if sheet.start is not None else []
        if min(sheet.height, sheet.width) > 1:  # Any sheet before it holds only a title or notes.
            sheets = [sheet]
            break
    if not sheets:
        raise InputError("The sheet is empty. Name another as FILE.xlsx:SHEET.")
    others = listing([title for title in names if title != sheets[0].name], 3)
    note = f"Read the sheet {sheets[0].name!r}, not {others}. Name another as FILE.xlsx:SHEET."
    return sheets[0], [note] if others else []


def _as_typed(cell: Any, decimal: str) -> str:
    """A cell's whole value, however the sheet rounds it for display."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return cell.value if isinstance(cell, CellError) else " ".join(str(cell).splitlines())
