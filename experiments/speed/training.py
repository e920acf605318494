"""Microseconds per ensemble step: uqflax, batched PyTorch and a bare scan, side by side.

    uv run --with torch python -m experiments.speed.training [--workloads=small,wide]

uqflax is timed through `fit`, as the difference between a long fit and a short one. "Same work"
does what the peers do. "Defaults" adds gradient clipping, weight decay, β-NLL, and validation with
a copy of the best weights. On a CPU, "huge" is timed only if it is named. PyTorch is timed only
if it is installed for the kind of device that JAX uses.
"""

import functools
import importlib.util

import jax
from absl import app, flags

import uqflax as uq
from experiments.speed import bare_scan
from experiments.speed.timing import best_times, print_header, print_row
from experiments.speed.workloads import WORKLOADS, Workload
from uqflax.engine.hosts import devices_in_words
from uqflax.engine.mesh import on_cpu

NAMES = flags.DEFINE_list("workloads", None, "Which workloads to time.")
flags.register_validator(
    NAMES, lambda given: set(given or ()) <= set(WORKLOADS), f"not in {list(WORKLOADS)}"
)
COLUMNS = (
    *("Workload", "PyTorch", "Bare scan", "uqflax: same work, defaults"),
    *("Speed-up over PyTorch", "Time against bare scan", "GFLOP/s"),
)
SHORT = 100  # steps
ACCELERATOR_STEPS = 5000  # Fewer small steps would be lost in the noise of a fit's other work.
SAME_WORK = uq.Training(optimizer="adam", clip_norm=None, validation_fraction=0)


def fit(work: Workload, data: tuple, same_work: bool, steps: int) -> uq.Model:
    training = SAME_WORK if same_work else uq.Training()
    return uq.fit(
        *data,
        method=uq.Ensemble(members=work.members),
        network=uq.MLP(width=work.width, depth=work.depth, activation="relu"),
        likelihood=uq.Gaussian(objective="nll" if same_work else "beta_nll"),
        training=training.replace(
            steps=steps,
            batch_size=work.batch_size,
            learning_rate=1e-3,
            patience=None,
            precision="bfloat16" if work.bfloat16 else "default",
        ),
        splits=uq.Splits(test_fraction=0, calibration_fraction=0),
        progress=False,
    )


def has_torch() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return jax.default_backend() == ("gpu" if torch.cuda.is_available() else "cpu")


def step_times(work: Workload) -> list[float | None]:
    """Seconds a step: any PyTorch, the bare scan at its best chunk size, same work, defaults."""
    per_device = work.members // jax.device_count()
    chunks = [None] + [c for c in (1, 8, 32) if c < per_device and on_cpu()]
    calls: dict = {("bare", chunk): bare_scan.trainer(work, chunk) for chunk in chunks}
    if has_torch():
        from experiments.speed import batched_torch

        calls["torch"] = batched_torch.trainer(work)
    more = work.steps if on_cpu() or work.bfloat16 else max(work.steps, ACCELERATOR_STEPS)
    for same_work in (True, False):
        for steps in (SHORT, SHORT + more):
            calls[same_work, steps] = functools.partial(fit, work, work.data(), same_work, steps)
    times = best_times(calls)
    return [
        times["torch"] / work.steps if "torch" in times else None,
        min(times["bare", chunk] for chunk in chunks) / work.steps,
        *((times[same, SHORT + more] - times[same, SHORT]) / more for same in (True, False)),
    ]


def row(name: str) -> list[str]:
    """A workload's cells under `COLUMNS`."""
    torch, bare, *ours = step_times(WORKLOADS[name])
    return [
        name,
        f"{torch * 1e6:,.0f}" if torch else "",
        f"{bare * 1e6:,.0f}",
        ", ".join(f"{seconds * 1e6:,.0f}" for seconds in ours),
        ", ".join(f"{torch / seconds:.1f}×" for seconds in ours) if torch else "",
        ", ".join(f"{seconds / bare:.2f}" for seconds in ours),
        f"{WORKLOADS[name].flops / ours[0] / 1e9:.0f}",
    ]


def chosen_workloads(backend: str) -> list[str]:
    suited = [name for name, work in WORKLOADS.items() if not (backend == "cpu" and work.bfloat16)]
    return suited if NAMES.value is None else NAMES.value


def main(_: list[str]) -> None:
    uq.use_all_cores()
    print(f"JAX {jax.__version__} on {devices_in_words()}\n")
    print_header(*COLUMNS)
    for name in chosen_workloads(jax.default_backend()):
        print_row(row(name))


if __name__ == "__main__":
    app.run(main)
