"""The supports that a user declares, those that a table's targets might have, and which to keep."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from uqflax.data.dataset import Dataset
from uqflax.data.piles import find_pile, has_long_tail
from uqflax.data.targets import observed
from uqflax.errors import InputError
from uqflax.likelihoods.support import Support, Supports
from uqflax.tables.names import find_columns

NEAR = 1.0  # sds of the target. A bound that no row comes so near to could change no score.
CAPS = 1, 100  # of shares and percentages
LEAST_GAIN = 1e-3  # of the CRPS. Clipping gains this where about 5% of a prediction lies outside.


def declarations(given: Any) -> tuple[str, ...]:
    """`Scaling.support` as it is saved: text for each, as in "mass=0:", or as in "0:" for all."""
    if isinstance(given, Mapping):
        pairs = [(f"{name}=", support) for name, support in given.items()]
    else:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        parted = (e.rpartition("=") if isinstance(e, str) else ("", "", e) for e in listed)
        pairs = [(name + equals, support) for name, equals, support in parted]
    return tuple(name + Support.declared(support).text for name, support in pairs)


def declared_supports(declared: Sequence[str], targets: Sequence[str]) -> list[Support]:
    """Each target's. A later declaration replaces an earlier one."""
    supports = dict.fromkeys(targets, Support())
    for name, equals, text in (each.rpartition("=") for each in declared):
        try:
            named = find_columns([name], targets) if equals else targets
        except InputError as error:
            raise InputError(f"A support is for a target. {error}") from None
        supports |= dict.fromkeys(named, Support.declared(text))
    return list(supports.values())


def proposed_supports(
    data: Dataset, rows: np.ndarray, settled: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """Options to try in a stack, by kind: the supports and log scales that these rows suggest.

    Each is a guess, for `kept_support` to judge. The other rows only withdraw one that they
    contradict, since the fit would refuse it. Targets that are `settled` get none.
    """
    if data.schema.classes or data.errors is not None:
        return {}
    known, everything = observed(data.y[rows]).T, observed(data.y[data.usable]).T
    supports, piled, clipped, logged = [], [], [], []
    for name, values, all_values in zip(data.schema.targets, known, everything, strict=True):
        pile = find_pile(values)
        support = Support.declared(pile.support if pile else _natural_bounds(values))
        if name in settled or support.is_real_line or not support.contains(all_values).all():
            continue
        supports.append(f"{name}={support.text}")
        if support.low == 0 and not support.discrete and has_long_tail(values):
            logged.append(name)
        if support.has_mass_at(all_values).any():
            piled.append(supports[-1])
        if support.bounds:
            clipped.append(f"{name}={Support(support.low, support.high).text}")
    proposals: dict[str, dict[str, Any]] = {
        "bounded": {"support": tuple(clipped), "clip": bool(piled)},
        "piled": {"support": tuple(piled)},
        "piled and bounded": {"support": tuple(supports) if 0 < len(piled) < len(supports) else ()},
        "logged": {"support": tuple(supports) if logged else (), "log_targets": tuple(logged)},
    }
    return {kind: options for kind, options in proposals.items() if options["support"]}


def kept_support(
    supports: Sequence[Support | Supports],
    crps: Sequence[np.ndarray],
    clipped: Collection[int] = (),
) -> int:
    """Which of these to keep, given the (rows, targets) CRPS of each on the same held-out rows.

    Only the CRPS compares a mass with a density. But clipping at a bound that no row crosses can
    only lower it, so the sample's own range would always win. A support must therefore beat the
    least restricted one clearly, in each target that it restricts further.

    Those in `clipped` did not train on their masses, which the CRPS hardly sees. So one of them
    that wins shows that its bounds are real, but yields to a trained one that is about as good.
    """
    targets = crps[0].shape[1]
    by_target = [support.by_target(targets) for support in supports]
    limits = np.array([[len(s.bounds) + s.discrete for s in each] for each in by_target])
    with np.errstate(divide="ignore"):  # Logarithms, since each target has units of its own.
        scores = np.nan_to_num([np.log(terms.mean(axis=0)).sum() for terms in crps], nan=np.inf)
    plain = int(np.lexsort([scores, limits.sum(axis=1)])[0])

    def beats(k: int, other: int, errors: float) -> np.ndarray:
        gains = crps[other] - crps[k]
        error = errors * gains.std(axis=0) / len(gains) ** 0.5
        return gains.mean(axis=0) > np.maximum(error, LEAST_GAIN * crps[other].mean(axis=0))

    def is_earned(k: int) -> bool:
        is_clear = beats(k, plain, 1) | (limits[k] <= limits[plain])
        return bool(is_clear.all() or scores[plain] > 1e300)

    def can_replace(k: int) -> bool:
        is_like = k not in clipped and scores[k] < 1e300 and (limits[k] >= limits[best]).all()
        return bool(is_like and not beats(best, k, 2).any())

    places = range(len(supports))
    best = min(filter(is_earned, places), key=scores.__getitem__)
    trained = filter(can_replace, places) if best in clipped else ()
    return min(trained, key=scores.__getitem__, default=best)


def _natural_bounds(values: np.ndarray) -> str:
    """0, and then 1 or 100, where the values come near them. Never the least value itself."""
    low, high, reach = values.min(), values.max(), NEAR * values.std()
    if low < 0:
        return "none"
    cap = next((str(cap) for cap in CAPS if max(cap - reach, 0.9 * cap) <= high <= cap), "")
    return f"{'0' if low <= reach else ''}:{cap}"
