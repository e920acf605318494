"""From option classes to absl flags, and from a command line and its config file to values."""

import ast
import contextlib
import dataclasses
import difflib
import re
import runpy
import sys
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from absl import flags

from uqflax.errors import InputError
from uqflax.files import CHECKPOINT, PAGE, Directory
from uqflax.options import Options, option

T = TypeVar("T", bound=Options)
Values = dict[str, Any]  # only those that the user has set, by each flag's `key`

PARSERS: dict[Any, flags.ArgumentParser] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
    tuple[str, ...]: flags.ListParser(),
}
WANTED = {bool: "true or false", int: "a whole number", float: "a number"}
KEYWORDS = {"true": True, "false": False, "none": None}
PREFIXED_FLAG = re.compile(r"--(?:no)?(?P<owner>\w+)\.(?P<name>\w+)(=|$)")
OTHER_NAMES = {"--epochs": "--steps", "--lr": "--learning_rate", "--out": "--output"}


class Common(Options):
    """The options that several commands have. Each command takes those that it needs."""

    workdir: str = option("", "The directory that fit wrote, or one for a study's results.")
    output: str = option("", "A .csv, .tsv or .parquet file. Default: standard output.")
    overwrite: bool = option(False, "Replace what the command writes, if it exists.")
    config: str = option("", "A Python file whose get_config() sets any of the flags.")
    test_data: str = option("", "Rows to score and judge the model on, in place of a test split.")
    coverage: float = option(0.9, "Of the conformal intervals or sets.", above=0, below=1)
    json: bool = option(False, "Print one JSON object in place of the text.")
    strict: bool = option(False, "Exit with status 3 on a verdict of fail.")
    trust_code: bool = option(
        False, "Import the network, likelihood or method of your own that the run names."
    )

    @contextlib.contextmanager
    def results_directory(self, names: Collection[str]) -> Iterator[Directory | None]:
        """Any `workdir`, locked for these files. Enter it first, so that a refusal costs no fit."""
        if not self.workdir:
            yield None
            return
        self._check_room(directory := Directory(self.workdir), names)
        with directory.locked():
            self._check_room(directory, names)
            yield directory

    def _check_room(self, directory: Directory, names: Collection[str]) -> None:
        if PAGE in names and (directory.path / CHECKPOINT).exists():
            raise InputError(
                f"{self.workdir} holds a fit, whose report this would replace. Choose another."
            )
        for file in (directory.path / name for name in names):
            if file.is_dir():
                raise InputError(f"{file} is a directory. Choose another --workdir.")
            if file.exists() and not self.overwrite:
                raise InputError(f"{file} exists. Choose another --workdir, or pass --overwrite.")


class Flag(NamedTuple):
    name: str
    type: Any  # as declared, with `| None` if "none" unsets it
    help: str
    owner: str = ""  # "method", "network" or "likelihood", for an option of one of those

    @property
    def key(self) -> str:
        """Its name among the values: `method.members` for --members and --method.members."""
        return f"{self.owner}.{self.name.rpartition('.')[2]}" if self.owner else self.name


class Unparsed(str):
    """The text for an option of the method, network or likelihood, until its class is known."""


Sections = Mapping[str, Sequence[Flag]]  # a command's flags, under the headings of --helpfull


def flags_of(*classes: type[Options], only: str = "", without: str = "") -> list[Flag]:
    """The flags of these classes. `only` and `without` are names with spaces between them."""
    return [
        Flag(field.name, _declared_type(field), _help(field))
        for cls in classes
        for field in _option_fields(cls)
        if (not only or field.name in only.split()) and field.name not in without.split()
    ]


def parse(command: str, arguments: Sequence[str], sections: Sections) -> Values:
    """The values from the flags, over those from any config file."""
    arguments = list(map(_canonical, arguments))
    known = {flag.name: flag for section in sections.values() for flag in section}
    parser = _define(sections)
    prefixed = _define_prefixed(parser, known, arguments)
    try:
        _, *stray = parser([command, *arguments])
    except flags.UnrecognizedFlagError as error:
        raise _unknown(command, "--", error.flagname, known) from None
    except (flags.Error, ValueError) as error:
        cause = error.__context__  # absl wraps what `parse_value` raises.
        raise cause if isinstance(cause, InputError) else InputError(f"{error}.") from None
    if stray:
        raise InputError(f"Unexpected {stray[0]!r}. Write --flag=value, or --flag and --noflag.")
    values: Values = {}
    for flag in (*known.values(), *prefixed):
        if parser[flag.name].present:
            value = getattr(
                parser, flag.name
            )  # A list flag gives a tuple each time it is repeated.
            values[flag.key] = (
                sum(value, ()) if isinstance(parser[flag.name], flags.MultiFlag) else value
            )
    return _read_config(command, values["config"], known) | values if "config" in values else values


def parse_value(name: str, declared: Any, text: str) -> Any:
    """Text as a value of the declared type, or as a Python literal if absl has no such type."""
    kind, is_optional = _without_none(declared)
    if is_optional and text.lower() == "none":
        return None
    if kind not in PARSERS:
        return KEYWORDS.get(text.lower(), _literal(text))
    # A W&B sweep agent writes lists as Python does, and may write whole numbers as floats.
    if kind == tuple[str, ...] and text.startswith("[") and isinstance(_literal(text), list):
        return tuple(map(str, _literal(text)))
    try:
        if kind is int and not text.isdecimal() and float(text).is_integer():
            return int(float(text))
        value = PARSERS[kind].parse(text)
    except ValueError:
        wanted = WANTED.get(kind, "a list with commas between its items")
        raise InputError(f"--{name} must be {wanted}, not {text!r}.") from None
    return tuple(value) if isinstance(value, list) else value


def build(cls: type[T], values: Values, required: Sequence[str] = ()) -> T:
    """An instance of `cls` from those of the values that are its options."""
    for field in _option_fields(cls):
        if field.name in required and not values.get(field.name):
            raise InputError(f"--{field.name} is needed. {field.metadata['help']}")
    return cls(**values_of(values, cls))


def values_of(values: Values, *classes: type[Options]) -> Values:
    """The values that are options of these classes."""
    return {flag.name: values[flag.name] for flag in flags_of(*classes) if flag.name in values}


def full_help(sections: Sections) -> str:
    return "\n".join(map(_define(sections).module_help, sections))


class _Parser(flags.ArgumentParser):
    """absl's own parsers, which `parse_value` calls, cannot unset an option."""

    def __init__(self, flag: Flag):
        self.flag, (self.kind, _) = flag, _without_none(flag.type)
        self.syntactic_help = PARSERS.get(self.kind, PARSERS[str]).syntactic_help

    def parse(self, argument: str) -> Any:
        if self.flag.owner:
            return Unparsed(argument)
        if self.kind not in PARSERS:  # Its class reads the text, as it does for --method.
            is_unset = self.kind != self.flag.type and argument.lower() == "none"
            return None if is_unset else argument
        return parse_value(self.flag.name, self.flag.type, argument)


def _define(sections: Sections) -> flags.FlagValues:
    """absl refuses a name that is defined twice, so each flag has exactly one owner."""
    parser = flags.FlagValues()
    for heading, section in sections.items():
        for flag in section:
            _define_flag(parser, flag, heading)
    return parser


def _define_flag(parser: flags.FlagValues, flag: Flag, heading: str | None = None) -> None:
    reader = _Parser(flag)
    common: dict[str, Any] = {"flag_values": parser, "module_name": heading}
    if reader.kind == tuple[str, ...] and not flag.owner:
        flags.DEFINE_multi(
            reader, flags.ArgumentSerializer(), flag.name, None, flag.help.rstrip("."), **common
        )
    else:
        flags.DEFINE(reader, flag.name, None, flag.help, boolean=reader.kind is bool, **common)


def _define_prefixed(
    parser: flags.FlagValues, known: Mapping[str, Flag], arguments: Sequence[str]
) -> list[Flag]:
    """Define the likes of --method.strength as they are met, and give those with no short name."""
    owners, added = {flag.owner for flag in known.values()}, []
    for match in filter(None, map(PREFIXED_FLAG.match, arguments)):
        owner, name = match["owner"], match["name"]
        if owner not in owners or (key := f"{owner}.{name}") in parser:
            continue
        if name in known and known[name].owner == owner:
            flags.DEFINE_alias(key, name, parser)
        else:  # Its type is not known yet. As a bool, it may be a switch, and still take a value.
            added.append(Flag(key, bool, "", owner))
            _define_flag(parser, added[-1])
    return added


def _read_config(command: str, path: str, known: Mapping[str, Flag]) -> Values:
    """Not with `config_flags`, which imports the file under a name of its own.

    A network that the file defines would then seem importable, and the saved run would not load.
    """
    from uqflax.model.overrides import flatten  # `check` has no config, and needs no Flax.

    if not Path(path).is_file():
        raise InputError(f"There is no config file {path}. Check the path.")
    sys.path.append(str(Path(path).resolve().parent))  # finds a network that lies beside it
    try:
        config = runpy.run_path(path)["get_config"]()
        config = dict(config.to_dict() if hasattr(config, "to_dict") else config)
    except Exception as error:  # The file is the user's code, and may raise anything.
        raise InputError(
            f"{path} must define get_config(), which returns a ConfigDict, but it gave {error!r}."
        ) from None
    owners, values = {flag.owner for flag in known.values() if flag.owner}, {}
    for name, value in flatten(config).items():
        owner, dot, _ = name.partition(".")
        if name not in known and not (dot and owner in owners):
            raise _unknown(command, "config.", name, known)
        values[known[name].key if name in known else name] = value
    return values


def _canonical(argument: str) -> str:
    """--config.seed=1 is --seed=1, even if the file has no seed. --batch-size is --batch_size."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].removeprefix("config.").partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _unknown(command: str, prefix: str, name: str, known: Collection[str]) -> InputError:
    typed, names = prefix + name, [prefix + each for each in known]
    near = difflib.get_close_matches(OTHER_NAMES.get(typed, typed), names, n=1, cutoff=0.7)
    advice = f"Did you mean {near[0]}?" if near else f"See uqflax {command} --helpfull."
    return InputError(f"{command} has no option {typed}. {advice}")


def _option_fields(cls: type[Options]) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(cls) if "help" in field.metadata]


def _declared_type(field: dataclasses.Field) -> Any:
    declared: Any = field.type
    return declared | None if field.default is None else declared


def _help(field: dataclasses.Field) -> str:
    text = field.metadata["help"]
    if choices := field.metadata["choices"]:
        text += f" One of {', '.join(choices)}."
    is_worth_showing = field.default not in (None, (), "") and field.default is not False
    return f"{text} Default: {field.default}." if is_worth_showing else text


def _without_none(declared: Any) -> tuple[Any, bool]:
    """A type less `| None`, and whether it had that."""
    is_union = typing.get_origin(declared) in (types.UnionType, typing.Union)
    parts = typing.get_args(declared) if is_union else (declared,)
    kinds = [part for part in parts if part is not types.NoneType]
    return kinds[0] if len(kinds) == 1 else Any, len(kinds) < len(parts)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError):
        return text
