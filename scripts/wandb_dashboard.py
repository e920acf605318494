"""Build a W&B workspace that compares the runs of a project.

python scripts/wandb_dashboard.py --entity=my-team --project=my-project [--dry_run]
"""

import argparse
from collections.abc import Sequence

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from uqflax.tracking import keys


def under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}/{name}" for name in names.split()]


CURVES = {
    "Training": [
        *under(keys.ENSEMBLE, "training_loss validation_nll active"),
        keys.THROUGHPUT,
    ],
    "Test set during training": under(f"{keys.DURING}/test", "nll accuracy rmse"),
    "Sampling": under(keys.ENSEMBLE, "log_density step_size divergences"),
}
BARS = {
    "Verdict": under(keys.VERDICT, "passed failed_checks"),
    "Scores": under(keys.SCORES, "nll rmse crps accuracy brier"),
    "Calibration": under(keys.CALIBRATION, "calibration_error ece z_std temperature"),
    "Conformal": under(keys.CONFORMAL, "coverage_90 width_90 size_90"),
    "Shifted": under(keys.SHIFTED, "nll rmse accuracy ece calibration_error coverage"),
    "Unfamiliar": under(keys.OOD_SETS, "auroc aupr fpr95 flagged"),
}
PICTURES = under(keys.PICTURES, "reliability predicted_against_true qq_plot_of_z set_sizes")
TABLES = under(keys.TABLES, "scores conformal checks sets")
STUDY = [
    *(f"{keys.PICTURES}/{score}_against_severity" for score in ("accuracy", "rmse", "nll", "ece")),
    f"{keys.PICTURES}/risk_against_coverage",
    f"{keys.FILES}/report_html",
]


def build(entity: str, project: str, name: str, group_by: str) -> workspaces.Workspace:
    content: dict[str, list] = {
        "Comparison": [
            panels.WeavePanelSummaryTable(table_name=f"{keys.TABLES}/comparison"),
            *(panels.MediaBrowser(title=key, media_keys=[key]) for key in STUDY),
        ],
        **{s: [panels.BarPlot(title=k, metrics=[k]) for k in own] for s, own in BARS.items()},
        **{
            section: [panels.LinePlot(title=key, x=keys.STEP, y=[key]) for key in own]
            for section, own in CURVES.items()
        },
        "Pictures": [panels.MediaBrowser(title=key, media_keys=[key]) for key in PICTURES],
        "Tables": [panels.WeavePanelSummaryTable(table_name=key) for key in TABLES],
    }
    # By study first, so that the seeds of two studies are never averaged together.
    groups: list = [workspaces.Metric("Group"), workspaces.Config(group_by)] if group_by else []
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[workspaces.Section(name=s, panels=p, is_open=True) for s, p in content.items()],
        runset_settings=workspaces.RunsetSettings(groupby=groups),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Build a W&B workspace that compares runs.")
    parser.add_argument("--entity", required=True, help="the user or team that owns the project")
    parser.add_argument("--project", required=True)
    parser.add_argument("--name", default="uqflax comparison", help="of the saved view")
    parser.add_argument("--group_by", default=keys.LABEL, help="a config key, or '' for none")
    parser.add_argument("--dry_run", action="store_true", help="list the panels, and save nothing")
    flags = parser.parse_args(argv)
    workspace = build(flags.entity, flags.project, flags.name, flags.group_by)
    if not flags.dry_run:
        print(workspace.save().url)
        return
    for section in workspace.sections:
        shown = (getattr(p, "table_name", "") or getattr(p, "title", "") for p in section.panels)
        print(f"{section.name}: {', '.join(shown)}")


if __name__ == "__main__":
    main()
