"""A batched PyTorch ensemble: all members in one `baddbmm`, trained by uqflax's default recipe."""

import itertools

import numpy as np
import torch
from torch.nn.functional import silu, softplus
from torch.optim.adamw import adamw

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

ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


def forward(weights: list[torch.Tensor], x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(members, rows, features) -> the (members, rows) mean and sd."""
    *hidden, (kernel, bias) = zip(weights[::2], weights[1::2], strict=True)
    for inner_kernel, inner_bias in hidden:
        x = silu(torch.baddbmm(inner_bias, x, inner_kernel))
    mean, raw = torch.baddbmm(bias, x, kernel).unbind(-1)
    return mean, softplus(raw) + 1e-6


def fit(job: Job, rows: Rows) -> np.ndarray:
    torch.manual_seed(0)
    x, y, new_x, _ = map(torch.from_numpy, rows)
    weights = []
    for inputs, outputs in itertools.pairwise([x.shape[1], *ENSEMBLE_LAYERS, 2]):
        kernel = torch.randn(MEMBERS, inputs, outputs) * inputs**-0.5
        weights += [kernel.requires_grad_(), torch.zeros(MEMBERS, 1, outputs, requires_grad=True)]
    moments = [[torch.zeros_like(tensor) for tensor in weights] for _ in range(2)]
    state = *moments, [], [torch.zeros(()) for _ in weights]
    batches, rng = [], np.random.default_rng(0)
    for step in range(job.steps):
        if not batches:
            order = np.stack([rng.permutation(len(x)) for _ in range(MEMBERS)])
            batches = list(
                torch.from_numpy(order).unfold(1, job.batch_size, job.batch_size).unbind(1)
            )
        batch = batches.pop().flatten()
        mean, sd = forward(weights, x.index_select(0, batch).view(MEMBERS, job.batch_size, -1))
        z = (y.index_select(0, batch).view(MEMBERS, -1) - mean) / sd
        beta_nll = (sd.log().addcmul(z, z, value=0.5) * sd.detach()).sum() / job.batch_size
        gradients = torch.autograd.grad(beta_nll, weights)
        with torch.no_grad():
            norms = torch.cat([each.flatten(1) for each in gradients], dim=1).norm(dim=1)
            excess = norms.clamp_(min=1).view(-1, 1, 1)
            clipped = [each.div_(excess) for each in gradients]
            # The function, since the class takes a second to import PyTorch's compiler.
            rates = {"lr": rate_at(step, job), "weight_decay": weight_decay(rows)}
            adamw(weights, clipped, *state, fused=True, **rates, **ADAM)
    with torch.no_grad():
        parts = [forward(weights, part.expand(MEMBERS, -1, -1)) for part in new_x.split(1024)]
    mean, sd = (torch.cat(each, dim=1).numpy() for each in zip(*parts, strict=True))
    return mixture_log_density(mean, sd, rows.new_y)


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # as XLA does
    serve(fit)
