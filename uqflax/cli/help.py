"""Each command's `--help`, kept as text, since the option classes behind it import JAX.

`python -m uqflax.cli.help` writes the text afresh, and a test fails while it is out of date.
"""

import importlib
from pathlib import Path

FILE = Path(__file__).with_suffix(".txt")
MARK = "==> "  # starts the line that names a command

COMMANDS = {
    "fit": "Fit and calibrate a model, and judge it on held-out rows.",
    "predict": "Write predictions with error bars for new rows.",
    "evaluate": "Score a saved model on rows whose targets are known.",
    "recalibrate": "Calibrate a saved model again, on new rows.",
    "compare": "Cross-validate several methods on the same rows.",
    "sweep": "Search over settings, and save the best model.",
    "enough": "Find how many members suffice, and whether more data would help.",
    "suggest": "Choose the inputs worth simulating next.",
    "check": "Judge anyone's error bars, class probabilities or chains.",
    "sbc": "Test a Bayesian method by simulation-based calibration.",
}


def overview() -> str:
    listed = "\n".join(f"  {command:13}{purpose}" for command, purpose in COMMANDS.items())
    return (
        "uqflax puts error bars on neural networks.\n\nUsage: uqflax COMMAND --flag=value ...\n\n"
        f"{listed}\n\nuqflax COMMAND --help lists a command's flags."
    )


def stored(name: str) -> str:
    sections = FILE.read_text(encoding="utf-8").split(MARK)[1:]
    return dict(section.split("\n", 1) for section in sections)[name].rstrip()


def derived(name: str, full: bool = False) -> str:
    from uqflax.cli.flags import help_text

    return help_text(name, importlib.import_module(f"uqflax.cli.{name}"), full)


if __name__ == "__main__":
    FILE.write_text("\n".join(f"{MARK}{n}\n{derived(n)}\n" for n in COMMANDS), encoding="utf-8")
