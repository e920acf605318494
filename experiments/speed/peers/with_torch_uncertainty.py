"""torch-uncertainty's regression routine, with uqflax's default recipe and a bare trainer."""

from collections.abc import Iterator

import numpy as np
import torch
from torch_uncertainty import TUTrainer
from torch_uncertainty.losses import BetaNLL
from torch_uncertainty.models.mlp import packed_mlp
from torch_uncertainty.routines import RegressionRoutine
from torch_uncertainty.transforms import RepeatTarget

from experiments.speed.peers.job import (
    ENSEMBLE_LAYERS,
    MEMBERS,
    Job,
    Rows,
    mixture_log_density,
    rate_at,
    serve,
    weight_decay,
)


def fit(job: Job, rows: Rows) -> np.ndarray:
    torch.manual_seed(0)
    x, y, new_x, _ = map(torch.from_numpy, rows)

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """In place of a `DataLoader`, which would gather one row at a time."""
        while True:
            for batch in torch.randperm(len(x)).unfold(0, job.batch_size, job.batch_size):
                yield x.index_select(0, batch), y.index_select(0, batch)

    # With this alpha the members have their full width and share no weight: a deep ensemble that
    # is batched, where `deep_ensembles` loops over its members.
    model = packed_mlp(
        x.shape[1],
        1,
        list(ENSEMBLE_LAYERS),
        num_estimators=MEMBERS,
        alpha=MEMBERS,
        activation=torch.nn.functional.silu,
        dist_family="normal",
    )
    adam = torch.optim.AdamW(model.parameters(), 1.0, weight_decay=weight_decay(rows), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: rate_at(step, job))
    beta_nll = BetaNLL(0.5)
    routine = RegressionRoutine(
        model,
        output_dim=1,
        loss=lambda normal, targets: beta_nll(normal.mean, targets, normal.variance),
        dist_family="normal",
        is_ensemble=True,
        optim_recipe={
            "optimizer": adam,
            "lr_scheduler": {"scheduler": schedule, "interval": "step"},
        },
        format_batch_fn=RepeatTarget(MEMBERS),
    )
    TUTrainer(
        accelerator="cpu",
        max_steps=job.steps,
        limit_val_batches=0,
        barebones=True,
        gradient_clip_val=MEMBERS**-0.5,  # The loss is the members' mean, so this is 1 for each.
    ).fit(routine, batches())
    with torch.no_grad():
        parts = [model.eval()(part) for part in new_x.split(1024)]
    mean, sd = (
        np.hstack([part[name].reshape(MEMBERS, -1) for part in parts]) for name in ("loc", "scale")
    )
    return mixture_log_density(mean, sd, rows.new_y)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # as XLA does
    torch.distributions.Distribution.set_default_validate_args(False)
    serve(fit)
