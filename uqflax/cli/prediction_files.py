"""Read a table of predictions beside the truth, which any program may have written.

Each column's role is as the flags of `check` say, or else as its name suggests.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from uqflax.diagnostics.evidence import ROUNDING, ClassEvidence, Evidence, RegressionEvidence
from uqflax.errors import InputError
from uqflax.options import Options, option
from uqflax.tables.kinds import counts_rows, holds_numbers, why_left_out
from uqflax.tables.names import find_columns, fold, listing, match
from uqflax.tables.notation import MISSING_LABELS
from uqflax.tables.roles import find_sentinels
from uqflax.tables.table import Table

TRUTH = re.compile(r"(?i)y|y.?(true|test|obs)|true|truth|target|obs|observed|actual|labels?")
WORDS = {"mean": "mean|mu|pred|prediction|predicted|hat", "std": "std|sd|sigma|stddev|stdev"}
PROB = "(?:p|probs?|proba|probability)"
# Sliced by something that the truth went into, even perfect predictions would look wrong.
OUTCOME = re.compile(
    r"(.*[\s_.-])?(resid\w*|err(or)?s?|correct|covered|hit|loss|nll|pit|z.?score|true|truth|label"
    r"|lower|upper|pred\w*)([\s_.-].*)?"
)
SAMPLE_ROWS = 1000  # enough to tell whether a column follows the truth
MakeEvidence = Callable[..., Evidence]  # from the arrays that come with it, and keywords


class Roles(Options):
    target: tuple[str, ...] = option((), "The columns of true values. Default: by their names.")
    mean: tuple[str, ...] = option((), "The columns of predicted means, one for each target.")
    std: tuple[str, ...] = option((), "The columns of predicted standard deviations.")
    probs: tuple[str, ...] = option(
        (), "The columns of class probabilities; or one, for the second of two classes."
    )
    classes: tuple[str, ...] = option((), "The labels, in the order of --probs.")
    features: tuple[str, ...] = option((), "Inputs to check across. Default: every usable one.")
    groups: tuple[str, ...] = option((), "Columns of groups to check, even if they hold numbers.")


class Predictions(NamedTuple):
    evidence: Evidence
    columns: dict[str, tuple[str, ...]]  # their names by role, and those "left_out"
    missing_lines: list[int]  # of the rows that lack the truth or a prediction


def read_predictions(table: Table, roles: Roles) -> Predictions:
    roles = _resolve_roles(roles, table)
    arrays, make_evidence = (_read_classification if roles.probs else _read_regression)(
        table, roles
    )
    keep = ~np.isnan(np.column_stack(arrays)).any(axis=1)
    if not keep.any():
        raise InputError("Every row lacks the truth or a prediction. Check the columns.")
    inputs, groups, left_out = _inputs_and_groups(table, roles, arrays)
    evidence = make_evidence(
        *(array[keep] for array in arrays),
        names=roles.target,
        lines=table.lines[keep],
        inputs={name: values[keep] for name, values in inputs.items()},
        groups={name: labels[keep] for name, labels in groups.items()},
    )
    columns = {"target": roles.target, "mean": roles.mean, "std": roles.std, "probs": roles.probs}
    columns |= {"inputs": tuple(inputs), "groups": tuple(groups), "left_out": left_out}
    return Predictions(evidence, columns, table.lines[~keep].tolist())


def _resolve_roles(roles: Roles, table: Table) -> Roles:
    """The roles with nothing left to guess: either `probs` and `classes`, or `mean` and `std`."""
    named = {role: names for role, names in vars(roles).items() if role != "classes"}
    roles = roles.replace(**{r: find_columns(names, table.names) for r, names in named.items()})
    roles = roles.replace(target=roles.target or _find_targets(table))
    if roles.probs and (roles.mean or roles.std or len(roles.target) > 1):
        raise InputError("--probs goes with one --target, and with no --mean or --std.")
    target, *more = roles.target
    has_std = roles.mean or roles.std or _candidates(table, "std", target)
    probs = roles.probs or (() if more or has_std else tuple(_probability_columns(table, target)))
    if probs:
        roles = roles.replace(
            probs=probs, classes=roles.classes or _class_labels(table, target, probs)
        )
        if not len(set(roles.classes)) == len(roles.classes) == max(len(probs), 2):
            raise InputError(f"--classes must be {max(len(probs), 2)} different labels.")
    else:
        roles = roles.replace(**{r: _named_or_found(roles, r, table) for r in WORDS})
    for name in roles.target:
        if name in roles.mean + roles.std + roles.probs + roles.features + roles.groups:
            raise InputError(f"{name!r} is the truth, so it can have no other role.")
    return roles


def _named_or_found(roles: Roles, role: str, table: Table) -> tuple[str, ...]:
    names = getattr(roles, role)
    if names and len(names) != len(roles.target):
        raise InputError(f"--{role} must name one column for each of {listing(roles.target)}.")
    is_alone = len(roles.target) == 1
    return names or tuple(
        _only_candidate(_candidates(table, role, target, is_alone), role, table)
        for target in roles.target
    )


def _find_targets(table: Table) -> tuple[str, ...]:
    """Columns with predictions named after them, or else the one that is named as the truth."""
    predicted = tuple(
        name
        for name in table.names
        if any(other.startswith(f"{name}_p_") for other in table.names)
        or all(_candidates(table, role, name, is_alone=False) for role in WORDS)
    )
    return predicted or (
        _only_candidate(list(filter(TRUTH.fullmatch, table.names)), "target", table),
    )


def _candidates(table: Table, role: str, target: str, is_alone: bool = True) -> list[str]:
    """Such as mass_mean or mean_mass; mean_0 for an array's y_0; or else a bare mean or y_pred."""
    words, stem = f"({WORDS[role]})", re.escape(target)
    patterns = [f"{stem}[_ .]{words}|{words}[_ .]{stem}"]
    if (numbered := re.fullmatch(r"(.*)(_\d+)", target)) and TRUTH.fullmatch(numbered[1]):
        patterns.append(f"(y.?)?{words}{numbered[2]}")
    patterns += [f"(y.?|pred.?)?{words}"] if is_alone else []
    found = (list(filter(re.compile(p, re.IGNORECASE).fullmatch, table.names)) for p in patterns)
    return next(filter(None, found), [])


def _only_candidate(candidates: list[str], role: str, table: Table) -> str:
    if len(candidates) != 1:
        choices = listing(candidates or table.names)
        raise InputError(
            f"Cannot tell which column is the {role}. Give --{role}: one of {choices}."
        )
    return candidates[0]


def _probability_columns(table: Table, target: str) -> dict[str, str | None]:
    """The columns that are named as probabilities, each with the class that its name gives."""
    for prefix in f"{re.escape(target)}_p", f"(?:y.?)?{PROB}":
        pattern = re.compile(rf"{prefix}(?:(?:[_ .]|(?=\d))(.+))?", re.IGNORECASE)
        if found := {name: m[1] for name in table.names if (m := pattern.fullmatch(name))}:
            return found
    return {}


def _class_labels(table: Table, target: str, probs: tuple[str, ...]) -> tuple[str, ...]:
    """The label of each column, from its name. Their order is never guessed."""
    labelled, levels = (
        _probability_columns(table, target),
        set(table.labels(target).levels) - MISSING_LABELS,
    )
    labels = tuple(labelled.get(name) or name for name in probs)
    if len(probs) > 1:
        return labels
    others = [level for level in levels if fold(level) != fold(labels[0])]
    if len(levels) == 2 and len(others) == 1:
        return others[0], labels[0]
    for pair in ("0", "1"), ("false", "true"):
        if set(map(fold, levels)) <= set(pair) and not labelled.get(probs[0]):
            return pair
    raise InputError(
        f"Cannot tell which class {probs[0]!r} is for. Give --classes=OTHER,ITS_CLASS, "
        "or one column for each class in --probs."
    )


def _read_regression(table: Table, roles: Roles) -> tuple[list[np.ndarray], MakeEvidence]:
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


def _read_classification(table: Table, roles: Roles) -> tuple[list[np.ndarray], MakeEvidence]:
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

    def make_evidence(y: np.ndarray, probs: np.ndarray, **more: Any) -> ClassEvidence:
        return ClassEvidence.from_probs(np.array(classes)[y.astype(int)], probs, classes, **more)

    return [indices[codes], probs], make_evidence


def _matrix(table: Table, names: Sequence[str]) -> np.ndarray:
    for name in names:
        values, stray = table.numbers(name)
        if (is_bad := stray | np.isinf(values)).any():
            advice = "it is no finite number. Correct it, or see --missing and --decimal."
            raise table.cell_error(name, is_bad, advice)
    return np.column_stack([table.numbers(name).values for name in names])


def _inputs_and_groups(
    table: Table, roles: Roles, arrays: list[np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], tuple[str, ...]]:
    """The inputs, the groups, and the names of the other columns."""
    taken = {*roles.target, *roles.mean, *roles.std, *roles.probs, *roles.groups}
    others = [name for name in table.names if name not in taken]
    prefixes = tuple(fold(f"{target}_") for target in roles.target)

    def is_usable(name: str) -> bool:
        is_named_as_outcome = fold(name).startswith(prefixes) or OUTCOME.fullmatch(fold(name))
        if is_named_as_outcome or why_left_out(table, name):
            return False
        if not holds_numbers(table, name):
            return True
        values, stray = table.numbers(name)
        is_outcome = not roles.probs and _is_outcome(values, *arrays)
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
    with_truth, with_mean = (
        max(_rank_correlation(values, c) for c in a.T) for a in (outcomes, mean)
    )
    return with_truth > max(0.999, with_mean)


def _rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """The size of the rank correlation; 0 where it cannot be told."""
    pair = np.array([a, b])[:, np.isfinite(a) & np.isfinite(b)]
    if pair.shape[1] < 10 or not np.ptp(pair, axis=1).all():
        return 0.0
    return np.abs(np.corrcoef([np.searchsorted(np.sort(x), x) for x in pair])).min()
