"""Keeping text from running as a formula in a spreadsheet, and reading it back as it was."""

import pandas as pd

from uqflax.data.cells import NUMBER

# How a cell starts that a spreadsheet would run. Text that looks escaped is escaped once more.
FORMULA = r"(?s)'*([=@\t\r]|[-+].*[^-+])"


def escaped(frame: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before each name or text cell that would be taken for a formula."""

    def escape(cells: pd.Series) -> pd.Series:
        if cells.dtype.kind in "biufmM":
            return cells
        text = cells.astype("string").fillna("")
        return text.mask(_is_formula(text), "'" + text)

    columns = {number: escape(cells) for number, (_, cells) in enumerate(frame.items())}
    return pd.DataFrame(columns).set_axis(escape(frame.columns.to_series()), axis=1)


def unescaped(cells: pd.Series) -> pd.Series:
    """Text cells without the apostrophe that `escaped` adds."""
    is_quoted = cells.str.startswith("'", na=False)
    if not is_quoted.any():
        return cells
    return cells.mask(is_quoted & _is_formula(cells), cells.str.slice(1))


def _is_formula(text: pd.Series) -> pd.Series:
    is_number = text.str.lstrip("'").str.strip().str.match(NUMBER, na=False)
    return text.str.match(FORMULA, na=False) & ~is_number
