"""What the docs of commit 5e62569 promised still holds. tests/released/ is their frozen copy."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from tests.examples import PAGES, SLOW_PAGES, examples, run
from uqflax.cli.main import main

RELEASED = Path(__file__).with_name("released")
EXAMPLES = RELEASED / "examples.md"
# Other tests run what these show, and each compiles programs of its own.
SLOW_SECTIONS = (
    "bayesian",
    "enough",
    "methods",
    "model_checks",
    "networks",
    "resuming",
    "sbc",
    "sweep",
    "tutorial",
)


def entries(name):
    lines = (RELEASED / name).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def is_in_todays_docs(section):
    """Whether test_docs.py already runs the same blocks, in the same order, by default."""
    for page in set(PAGES) - set(SLOW_PAGES):
        remaining = map(str.strip, examples(page))
        if all(block.strip() in remaining for block in examples(EXAMPLES, section)):
            return True
    return False


def sections_to_run():
    return [
        pytest.param(section, marks=[pytest.mark.slow] * (section in SLOW_SECTIONS))
        for section in re.findall(r"^## (\w+)$", EXAMPLES.read_text(encoding="utf-8"), re.MULTILINE)
        if not is_in_todays_docs(section)
    ]


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
@pytest.mark.parametrize("section", sections_to_run())
def test_examples_run(section, tmp_path, monkeypatch):
    run(examples(EXAMPLES, section), EXAMPLES, tmp_path, monkeypatch)


def test_every_name_is_still_the_real_one():
    faults = {entry: fault for entry in entries("names.txt") if (fault := name_fault(entry))}
    assert faults == {}


@pytest.mark.parametrize("entry", entries("flags.txt"), ids=lambda entry: entry.split()[0])
def test_every_flag_is_still_there(entry, capsys):
    command, *flags = entry.split()
    assert main([command, "--helpfull"]) == 0
    listed = re.findall(r"^\s*--(?:\[no\])?(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert [flag for flag in flags if flag.removeprefix("--") not in listed] == []


def name_fault(entry):
    """What is wrong today with an entry such as `uqflax.load(path, *, network)`, if anything."""
    path, _, arguments = entry.removesuffix(")").partition("(")
    owner_path, name = path.rsplit(".", 1)
    owner = pkgutil.resolve_name(owner_path)
    if not hasattr(owner, name):
        fields = [inspect.get_annotations(base) for base in getattr(owner, "__mro__", ())]
        return None if any(name in each for each in fields) else "missing"
    item = getattr(owner, name)
    item = getattr(item, "fget", item)
    if inspect.ismodule(owner):
        if owner.__name__ != owner_path or item.__name__ != name:
            return f"an alias of {item.__name__} in {owner.__name__}"
        if not hasattr(owner, "__path__") and item.__module__ != owner_path:
            return f"defined in {item.__module__}"
    return argument_fault(item, arguments) if arguments else None


def argument_fault(function, arguments):
    """`_` stands for an argument of a hook, which is always passed by position."""
    by_position, _, by_name = (re.findall(r"\w+", part) for part in arguments.partition("*"))
    today = dict(inspect.signature(function).parameters)
    today.pop("self", None)
    positional = [name for name, each in today.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    kept = len(positional) >= len(by_position) and all(
        old in ("_", new) for old, new in zip(by_position, positional, strict=False)
    )
    if not kept:
        return f"takes {positional} by position"
    if missing := [name for name in by_name if name not in today]:
        return f"does not take {missing}"
    known = {*positional[: len(by_position)], *by_name}
    required = [
        name
        for name, each in today.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return f"now needs {added}" if (added := set(required) - known) else None
