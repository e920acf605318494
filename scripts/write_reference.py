"""Write docs/reference.md from the code: python scripts/write_reference.py"""

import dataclasses
import functools
import importlib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uqflax as uq
from uqflax.cli.flags import flags_of
from uqflax.cli.main import COMMANDS
from uqflax.options import Options

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
WITH_MEMBERS = "Model", "Predictive", "RegressionPredictive", "ClassPredictive"
# Public only among the package's own files.
INTERNAL = {
    "Model": "inputs predict_rows to_run",
    "Predictive": "as_matrix draw_log_probs draw_summaries epistemic_deviations epistemic_variance "
    "evaluate including outputs require_several_draws with_outputs",
    "RegressionPredictive": "as_matrix centre_and_spread draw_pit errors logged names_among",
    "ClassPredictive": "as_matrix",
    "uqflax.calibration": "by_fold check_recalibration",
    "uqflax.scores": "by_unit",
}
OPENING = """# Reference

Every public name, after `import uqflax as uq`, and every flag. A class of options has one
argument for each [flag](#flags) of that name. `--method.NAME`, `--network.NAME` and
`--likelihood.NAME` set any option of those three, also of your own classes.
`python scripts/write_reference.py` writes this page.
"""


def page() -> str:
    public = {name: getattr(uq, name) for name in uq.__all__}
    modules = {name: each for name, each in public.items() if inspect.ismodule(each)}
    parts = [OPENING, section("uq", {n: v for n, v in public.items() if n not in modules})]
    parts += [section(f"uq.{name}", members(public[name])) for name in WITH_MEMBERS]
    parts += [section(f"uq.{name}", members(module)) for name, module in modules.items()]
    parts += [section("uqflax.sklearn", members(importlib.import_module("uqflax.sklearn")))]
    return "\n".join([*parts, *command_line()])


def members(owner: Any) -> dict[str, Any]:
    """A module's `__all__`; or else what a module or class defines under public names."""
    if hasattr(owner, "__all__"):
        return {n: getattr(owner, n) for n in owner.__all__ if callable(getattr(owner, n))}
    hidden, is_class = INTERNAL.get(owner.__name__, "").split(), inspect.isclass(owner)
    every = {n: getattr(owner, n) for n in vars(owner) if n[0] != "_" and n not in hidden}
    return {
        name: each
        for name, each in every.items()
        if isinstance(each, property | functools.cached_property)
        or (callable(each) and (is_class or each.__module__ == owner.__name__))
    }


def section(title: str, named: dict[str, Any]) -> str:
    lines = [f"- `{name}{signature(each)}`: {summary(each)}" for name, each in named.items()]
    return "\n".join([f"## `{title}`", "", *lines, ""])


def signature(item: Any) -> str:
    """With no annotations. Properties, errors and results are not for a user to call."""
    if not callable(item) or (inspect.isclass(item) and issubclass(item, BaseException)):
        return ""
    if inspect.isclass(item) and issubclass(item, Options):
        defaults = {field.name: field.default for field in dataclasses.fields(item)}
        return f"({', '.join(f'{f.name}={defaults[f.name]!r}' for f in flags_of(item))})"
    is_result = dataclasses.is_dataclass(item) and not issubclass(item, uq.Listener)  # type: ignore[arg-type]
    if is_result or hasattr(item, "_fields"):
        return ""
    parameters = inspect.signature(item).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<function .*?>(?=[,)])", "...", str(inspect.Signature(bare)))


def summary(item: Any) -> str:
    """The first sentence of the docstring."""
    text = " ".join((inspect.getdoc(item) or "").split("\n\n")[0].split())
    if not text or text.startswith(f"{getattr(item, '__name__', None)}("):  # a dataclass's own
        raise ValueError(f"{getattr(item, 'fget', item)} needs a docstring.")
    return re.split(r"(?<=[\w)`]\.)(?<!al\.) (?=[A-Z`])", text)[0]


def command_line() -> Iterator[str]:
    users: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    yield "## Commands\n"
    for command, purpose in COMMANDS.items():
        sections = importlib.import_module(f"uqflax.cli.{command}").FLAGS.values()
        flags = [flag for section in sections for flag in section]
        for flag in flags:
            short_for = f" Short for `--{flag.key}`." if flag.owner else ""
            users[flag.name][flag.help + short_for].append(command)
        yield f"- `uqflax {command}`: {purpose} {', '.join(f'`--{f.name}`' for f in flags)}"
    yield "\n## Flags\n\n| Flag | Meaning |\n| --- | --- |"
    for name, meanings in sorted(users.items()):
        for meaning, commands in meanings.items():
            where = f" of {', '.join(commands)}" if len(meanings) > 1 else ""
            yield f"| `--{name}`{where} | {meaning} |"
    yield ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
