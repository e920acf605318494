"""Check a table of predictions beside the truth."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from uqflax.data.cells import MISSING_LABELS
from uqflax.data.columns import counts_rows, holds_numbers, why_left_out
from uqflax.data.names import fold, listing, match
from uqflax.data.sentinels import find_sentinels
from uqflax.data.table import Table
from uqflax.diagnostics import ClassEvidence, RegressionEvidence, judge
from uqflax.diagnostics.evidence import ROUNDING
from uqflax.diagnostics.independence import with_dependence
from uqflax.errors import InputError
from uqflax.reporting.checked import Checked
from uqflax.reporting.checked.roles import Roles, resolve
from uqflax.reporting.verdict import paragraph, verdict_text

# Sliced by something that the truth went into, even perfect predictions would look wrong.
OUTCOME = re.compile(
    r"(.*[\s_.-])?(resid\w*|err(or)?s?|correct|covered|hit|loss|nll|pit|z.?score|true|truth|label"
    r"|lower|upper|pred\w*)([\s_.-].*)?"
)
SAMPLE_ROWS = 1000
AS_NORMAL = "Each prediction is taken as normal. For a uqflax model, evaluate uses its true shape."
AS_NEW = "Each row is taken as new to the model. On rows that trained it, the verdict is void."
UNASKED = "Only columns known before the truth can be inputs or groups: name them in --features."


def check_table(table: Table, roles: Roles) -> Checked:
    roles = resolve(roles, table)
    columns, build = _classes(table, roles) if roles.probs else _numbers(table, roles)
    keep = ~np.isnan(np.column_stack(columns)).any(axis=1)
    if not keep.any():
        raise InputError("Every row lacks the truth or a prediction. Check the columns.")
    notes = list(table.notes)
    if missing := table.lines[~keep].tolist():
        unit = "line" if table.delimiter else "row"
        notes.append(
            f"Left out {len(missing):,} of {len(table):,} rows, which lack the truth or a "
            f"prediction: {unit}{'s' * (len(missing) > 1)} {listing(missing)}."
        )
    inputs, groups, left_out = _context(table, roles, columns)
    evidence = build(
        *(column[keep] for column in columns),
        names=roles.target,
        lines=table.lines[keep],
        inputs={name: values[keep] for name, values in inputs.items()},
        groups={name: labels[keep] for name, labels in groups.items()},
    )
    evidence = with_dependence(evidence)
    verdict = judge(evidence, own_fit=False)
    if any(f"{target}_aleatoric_std" in table.names for target in roles.target):
        notes.append(AS_NORMAL)
    if "extrapolating" in table.names:  # Users often predict the very file that they fitted.
        notes.append(AS_NEW)
    is_local = any(c.failed and c.name.endswith(("inputs", "groups")) for c in verdict.checks)
    notes += [UNASKED] if is_local and not roles.features else []

    used = {"target": roles.target, "mean": roles.mean, "std": roles.std, "probs": roles.probs}
    used |= {"inputs": tuple(inputs), "groups": tuple(groups), "left_out": left_out}
    facts = {role.replace("_", " ").capitalize(): listing(n) for role, n in used.items() if n}
    lines = [
        paragraph(text, label) for label, text in [*facts.items(), *(("Note", n) for n in notes)]
    ]
    metrics = {"status": verdict.status, "rows": len(evidence), "verdict": verdict.to_json()}
    return Checked(
        "\n".join([f"Read {len(table):,} rows", *lines, "", verdict_text(verdict)]),
        metrics | {"columns": used, "missing_lines": missing, "notes": notes},
        {"verdict": verdict, "evidence": evidence, "facts": facts, "notes": tuple(notes)},
    )


def _numbers(table: Table, roles: Roles) -> tuple[list[np.ndarray], Any]:
    """The truth, the mean and the sd, each (rows, targets), and what makes evidence of them."""
    columns = [_matrix(table, names) for names in (roles.target, roles.mean, roles.std)]
    present = [n for n in roles.target + roles.mean if np.isfinite(table.numbers(n).values).any()]
    if not table.notation.missing and (found := find_sentinels(table, present)):
        value, names = found.popitem()
        raise InputError(
            f"{value} looks like a missing value in {listing(names, 3)}. "
            f"Pass --missing={value}, or --missing=NA to keep it."
        )
    for name, std in zip(roles.std, columns[2].T, strict=True):
        if (std <= 0).any():
            raise table.cell_error(name, std <= 0, "a standard deviation must be above 0.")
    return columns, RegressionEvidence.from_gaussian


def _classes(table: Table, roles: Roles) -> tuple[list[np.ndarray], Any]:
    """(rows,) class indices and (rows, classes) probabilities, and what makes evidence of them."""
    (target,), classes, probs = roles.target, roles.classes, _matrix(table, roles.probs)
    for name, column in zip(roles.probs, probs.T, strict=True):
        if (is_outside := (column < 0) | (column > 1)).any():
            raise table.cell_error(name, is_outside, "a probability must be from 0 to 1.")
    probs = np.hstack([1 - probs, probs]) if len(roles.probs) == 1 else probs
    if (is_off := abs(probs.sum(axis=1) - 1) > ROUNDING).any():
        raise InputError(
            f"{listing(roles.probs)} sum to {probs[is_off][0].sum():.3g}, not 1, in "
            f"{table.where(int(is_off.argmax()))}. Name one column for each class in --probs."
        )
    levels, codes = table.labels(target)
    indices = np.full(len(levels) + 1, np.nan)  # The last is for code -1, a blank.
    for code, level in enumerate(levels):
        if (label := match(level, classes)) is not None:
            indices[code] = classes.index(label)
        elif level not in MISSING_LABELS:
            advice = f"the classes are {listing(classes)}. Give --classes in the order of --probs."
            raise table.cell_error(target, codes == code, advice)

    def build(y: np.ndarray, probs: np.ndarray, **more: Any) -> ClassEvidence:
        return ClassEvidence.from_probs(np.array(classes)[y.astype(int)], probs, classes, **more)

    return [indices[codes], probs], build


def _matrix(table: Table, names: Sequence[str]) -> np.ndarray:
    for name in names:
        values, stray = table.numbers(name)
        if (is_bad := stray | np.isinf(values)).any():
            advice = "it is no finite number. Correct it, or see --missing and --decimal."
            raise table.cell_error(name, is_bad, advice)
    return np.column_stack([table.numbers(name).values for name in names])


def _context(table: Table, roles: Roles, columns: list[np.ndarray]) -> tuple[dict, dict, tuple]:
    """The inputs, the groups, and the names of the other columns."""
    taken = {*roles.target, *roles.mean, *roles.std, *roles.probs, *roles.groups}
    others = [name for name in table.names if name not in taken]
    own = tuple(fold(f"{target}_") for target in roles.target)

    def is_usable(name: str) -> bool:
        if fold(name).startswith(own) or OUTCOME.fullmatch(fold(name)) or why_left_out(table, name):
            return False
        if not holds_numbers(table, name):
            return True
        values, stray = table.numbers(name)
        is_outcome = not roles.probs and _is_outcome(values, *columns)
        return not (stray.any() or counts_rows(table, name) or is_outcome)

    inputs, groups = {}, {}
    for name in [*(roles.features or filter(is_usable, others)), *roles.groups]:
        if name not in roles.groups and holds_numbers(table, name):
            inputs[name] = (
                _matrix(table, [name])[:, 0] if roles.features else table.numbers(name)[0]
            )
        else:
            levels, codes = table.labels(name)
            groups[name] = np.array([*levels, "missing"], object)[codes]
    return inputs, groups, tuple(name for name in others if name not in inputs | groups)


def _is_outcome(values: np.ndarray, y: np.ndarray, mean: np.ndarray, std: np.ndarray) -> bool:
    """Whether a column keeps in step with the truth or an error, but for rounding.

    So does the one input of an accurate model, but that follows the prediction more closely still.
    """
    values, y, mean, std = (array[:SAMPLE_ROWS] for array in (values, y, mean, std))
    error = y - mean
    outcomes = np.hstack([y, error, abs(error), error / std, abs(error) / std])
    with_truth, with_mean = (max(_in_step(values, c) for c in a.T) for a in (outcomes, mean))
    return with_truth > max(0.999, with_mean)


def _in_step(a: np.ndarray, b: np.ndarray) -> float:
    """The size of the rank correlation; 0 where it cannot be told."""
    pair = np.array([a, b])[:, np.isfinite(a) & np.isfinite(b)]
    if pair.shape[1] < 10 or not np.ptp(pair, axis=1).all():
        return 0.0
    return np.abs(np.corrcoef([np.searchsorted(np.sort(x), x) for x in pair])).min()
