import importlib
from collections import Counter

import pytest
from flax import nnx

import uqflax as uq
from tests import small
from uqflax.cli import compare, fit, sweep
from uqflax.cli.flags import build, flags_of, parse
from uqflax.cli.main import COMMANDS
from uqflax.errors import InputError
from uqflax.model.config import CHOICES
from uqflax.model.overrides import OWNERS, SHORT_NAMES
from uqflax.options import option
from uqflax.studies.search import Search, configured

CLASHING, LAYERS = f"{__name__}.Clashing", f"{__name__}.Layers"


class Clashing(uq.Ensemble):
    """Its options have the names of other owners' flags."""

    steps: int = option(1, "Not those of training.")
    width: float = option(1.0, "Not that of the network.")
    seed: str = option("", "Not that of the fit.")
    strict: bool = option(False, "Not that of the command.")
    target: tuple[str, ...] = option((), "Not the columns.")


class Layers(nnx.Module):
    def __init__(self, inputs, outputs, rngs, layers=(4,), width: int = 4, gated=False):
        pass


def config_from(line, *more):
    values = parse("fit", [*line.split(), *more], fit.FLAGS)
    return fit.config_for(values, small.dataset(*small.curve()))


def config_file(folder, *lines):
    body = "".join(f"    {line}\n" for line in ("config = ConfigDict()", *lines, "return config"))
    (file := folder / "config.py").write_text(
        f"from ml_collections import ConfigDict\ndef get_config():\n{body}"
    )
    return f"--config={file}"


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        (["--overwrite"], {"overwrite": True}),
        (["--nooverwrite"], {"overwrite": False}),
        (["--overwrite=false"], {"overwrite": False}),
        (["--batch-size", "8"], {"batch_size": 8}),
        (["--seed=1", "--config.seed=2"], {"seed": 2}),
        (["--patience=None"], {"patience": None}),
        (['--target=a, b,"c,d"', "--target=e"], {"target": ("a", "b", "c,d", "e")}),
        (["--missing", "-200"], {"missing": ("-200",)}),
        (["--members=2", "--method.members", "3"], {"method.members": "3"}),
        (["--config.method.members=3", "--members=2"], {"method.members": "2"}),
    ],
)
def test_only_what_was_set_is_parsed(arguments, values):
    assert parse("fit", arguments, fit.FLAGS) == values


def test_a_misspelt_key_in_a_config_file_is_refused(tmp_path):
    (file := tmp_path / "config.py").write_text("def get_config(): return {'sead': 1}")
    with pytest.raises(InputError, match=r"Did you mean config\.seed"):
        parse("fit", [f"--config={file}"], fit.FLAGS)


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_belongs_to_two_groups(command):
    sections = importlib.import_module(f"uqflax.cli.{command}").FLAGS.values()
    names = [flag.name for section in sections for flag in section]
    assert sorted(names) == sorted(set(names))


def test_a_short_name_has_one_owner_and_is_an_option_of_it():
    assert set(Counter(" ".join(SHORT_NAMES.values()).split()).values()) == {1}
    for name, choice in OWNERS.items():
        assert name in [flag.name for flag in flags_of(*CHOICES[choice].values())]


def test_options_of_one_name_go_each_to_its_owner():
    config = config_from(
        f"--method={CLASHING} --steps=30 --width=5 --seed=7 --members=2 --method.steps=1e3",
        *("--method.width=0.5", "--method.seed=12", "--method.strict", "--method.target=a,b"),
    )
    assert (config.training.steps, config.network.width, config.seed) == (30, 5, 7)
    assert config.method == Clashing(
        members=2, steps=1000, width=0.5, seed="12", strict=True, target=("a", "b")
    )
    assert config_from(f"--method={CLASHING} --steps=30 --width=5").method == Clashing()
    assert not config_from(f"--method={CLASHING}(strict=True) --nomethod.strict").method.strict


def test_a_prefix_reaches_built_in_classes_and_a_factory():
    config = config_from("--network.width=5 --likelihood=mixture --likelihood.components=2")
    assert (config.network.width, config.likelihood.components) == (5, 2)
    config = config_from(f"--network={LAYERS}(width=2) --network.layers=8,4 --network.gated=true")
    assert config.network.arguments == {"width": 2, "layers": (8, 4), "gated": True}
    with pytest.raises(InputError, match="--width must be a whole number"):
        config_from(f"--network={LAYERS} --network.width=wide")
    with pytest.raises(InputError, match=r"no option 'gate'.* Its options: .*gated"):
        config_from(f"--network={LAYERS} --network.gate=true")


def test_a_config_file_nests_them_and_flags_override_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that what parsing adds to the path is undone
    lines = f"config.method = dict(name={CLASHING!r}, steps=2, members=3)", "config.steps = 30"
    config = config_from("--config.method.steps=4", config_file(tmp_path, *lines))
    assert (config.method, config.training.steps) == (Clashing(steps=4, members=3), 30)
    assert config_from("--members=5", config_file(tmp_path, *lines)).method.members == 5
    with pytest.raises(InputError, match=r"method\.members is set twice"):
        config_from("", config_file(tmp_path, *lines, "config.members = 4"))


def test_a_search_tells_a_methods_option_from_the_flag_of_that_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = config_file(tmp_path, "config.search = dict(method=dict(steps=[2, 3]), steps=[30])")
    settings = build(Search, parse("sweep", [file], sweep.FLAGS)).settings(0, None)
    data, config = small.dataset(*small.curve()), config_from(f"--method={CLASHING}")
    for configure in fit.config_for, lambda values, data: configured(config, data, values):
        configs = [configure({"method": CLASHING} | setting, data) for setting in settings]
        assert [(c.method.steps, c.training.steps) for c in configs] == [(2, 30), (3, 30)]


def test_a_comparison_gives_a_prefixed_option_to_the_methods_that_have_it():
    values = parse("compare", ["--method.steps=3", "--steps=30"], compare.FLAGS)
    methods = compare.Study(methods={"ours": CLASHING, "plain": "ensemble"}).variants()
    ours, plain = compare.configs_for(values, small.dataset(*small.curve()), methods).values()
    assert (ours.method.steps, ours.training.steps, plain.method) == (3, 30, uq.Ensemble())
