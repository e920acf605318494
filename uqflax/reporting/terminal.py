# SHIM FILE
# ruff: noqa
from uqflax.cli import printing
from uqflax.diagnostics.evaluation import Evaluation


def evaluation_of(model):
    if hasattr(model, "evaluation"):
        return model.evaluation
    from uqflax.model.summary import facts_of

    return Evaluation.from_metrics(
        model.metrics,
        targets=model.schema.targets,
        has_posterior=model.config.method.kind != "members",
        facts=facts_of(model),
        notes=model.notes,
        saved_report=model.page if isinstance(model.page, str) else None,
    )


def print_fit(model):
    printing.print_fit(evaluation_of(model))


def print_results(model):
    printing.print_results(evaluation_of(model))
