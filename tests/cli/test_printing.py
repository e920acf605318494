import dataclasses

from uqflax.cli.printing import print_results


def test_names_are_neither_markup_nor_control_codes(model, capsys):
    scores = model.metrics["targets"]["y"]
    names = ["mass [kg]", "[/bold]", "a\x1b[2Jb", "fourth"]
    evaluation = model.evaluation
    renamed = evaluation.scores | {"targets": dict.fromkeys(names, scores)}
    print_results(dataclasses.replace(evaluation, scores=renamed))
    out = capsys.readouterr().out
    assert "\x1b" not in out
    for text in ("mass [kg]", "[/bold]", r"a\x1b[2Jb", "fourth", "each target on its own"):
        assert text in out
