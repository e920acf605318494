"""scikit-learn-contrib's bde, with a device for each core and JAX's cache of compiled programs."""

import os

import jax
import numpy as np
from bde import BdeRegressor

from experiments.speed.peers.job import (
    CHAIN_LAYERS,
    CHAINS,
    CORES,
    DRAWS,
    Job,
    Rows,
    mixture_log_density,
    serve,
)


def fit(job: Job, rows: Rows) -> np.ndarray:
    half, epochs = job.steps // 2, job.steps // 4
    model = BdeRegressor(
        n_members=CHAINS,
        hidden_layers=list(CHAIN_LAYERS),
        activation="relu",
        lr=job.learning_rate,
        epochs=epochs,  # Each is one step on all rows.
        patience=epochs,  # With None, version 1.0.2 starts its chains from the untrained weights.
        warmup_steps=half,
        n_samples=half,
        n_thinning=half // DRAWS,
    ).fit(rows.x, rows.y)
    outputs = np.asarray(model.predict(rows.new_x, raw=True)).reshape(-1, len(rows.new_y), 2)
    sd = np.logaddexp(0, outputs[..., 1]) + 1e-6
    return mixture_log_density(outputs[..., 0], sd, rows.new_y)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CORES)
    jax.config.update("jax_compilation_cache_dir", os.environ["XDG_CACHE_HOME"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    serve(fit)
