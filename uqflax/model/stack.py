"""The options of a stack: which candidates to fit. `stacking.py` weighs them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from uqflax.data.splits import DEFAULT_FOLDS
from uqflax.errors import InputError
from uqflax.methods import METHODS, Method
from uqflax.model.candidates import FOLDS
from uqflax.options import option

MOST_CANDIDATES = 100


def split_at_commas(text: str) -> list[str]:
    """Commas part methods, except within their brackets."""
    return [each.strip() for each in re.split(r",(?![^()]*\))", text) if each.strip()]


def _by_name(given: Any) -> dict[str, Any]:
    listed = split_at_commas(given) if isinstance(given, str) else given
    if not isinstance(listed, list | tuple | Mapping) or not 0 < len(listed) <= MOST_CANDIDATES:
        raise InputError(
            f"candidates must be a list, or a dict by name, of 1 to {MOST_CANDIDATES} methods or "
            f"dicts of options, not {given!r}."
        )
    if isinstance(listed, Mapping):
        if unnamed := [name for name in listed if not (isinstance(name, str) and name.strip())]:
            raise InputError(f"The name of a candidate must be text, not {unnamed[0]!r}.")
        return dict(listed)
    names = list(map(_name_of, listed))
    counts = Counter(names)
    numbered = (n if counts[n] == 1 else f"{n} {i}" for i, n in enumerate(names, start=1))
    return dict(zip(numbered, listed, strict=True))


def _name_of(candidate: Any) -> str:
    method = candidate.get("method", "ensemble") if isinstance(candidate, Mapping) else candidate
    method = method.get("name", "ensemble") if isinstance(method, Mapping) else method
    if isinstance(method, str):
        return method.partition("(")[0].strip()
    return getattr(method, "__name__", type(method).__name__).lower()


class Stack(Method):
    """Unlike candidates, mixed with the weights that score best on held-out rows (Yao et al. 2018).

    A candidate is a method, or a dict of `fit`'s options for the method, network, likelihood,
    training and scaling, as in `{"method": "mcmc", "width": 32}`. What `fit` itself is given goes
    to each candidate that does not set it, and to all those of an effort.
    """

    effort: str | None = option(
        None,
        "How much a stack may cost, which chooses its candidates. "
        "Default: standard, unless candidates are given.",
        choices=FOLDS,
    )
    candidates: Any = option(
        None,
        "Those of a stack, as in 'ensemble,mcmc(chains=4)', beside any effort's.",
        convert=_by_name,
    )

    @property
    def chosen_effort(self) -> str | None:
        return self.effort or (None if self.candidates else "standard")

    @property
    def folds(self) -> int:
        """How many to cross-fit with, unless the splits say."""
        return FOLDS[effort] if (effort := self.chosen_effort) else DEFAULT_FOLDS


ALL_METHODS: dict[str, type[Method]] = METHODS | {"stack": Stack}
