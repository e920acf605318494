"""A sweep, as text for the terminal."""

from uqflax.report.score_tables import plus_minus
from uqflax.reporting.terminal import say
from uqflax.studies.sweep import Swept, in_words

MOST_SHOWN = 15


def print_sweep(result: Swept) -> None:
    table, worked = result.table, result.table.dropna(subset="validation_nll")
    say(
        f"\n{len(table):,} settings, of which {result.reused:,} were reused and "
        f"{len(table) - len(worked):,} failed. The best on {len(result.validation_rows):,} "
        "validation rows, ± one standard error:\n"
    )
    top = worked.head(MOST_SHOWN)
    shown = top[list(result.best)].astype(object).fillna("None")
    for label, key in ("Validation NLL", "validation_nll"), ("Above the best", "gap"):
        shown[label] = list(map(plus_minus, top[key], top[f"{key}_se"]))
    shown.iloc[0, -1] = "best"
    say(shown.to_string(index=False))
    say(f"\nChosen: {in_words(result.best)}")
    if ties := (worked.gap < 2 * worked.gap_se).sum():
        say(f"{ties:,} more lie within two standard errors of it.")
