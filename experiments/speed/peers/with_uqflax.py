"""uqflax through `fit` and `predict`. Like the peers, it trains on all rows and calibrates none."""

import numpy as np

import uqflax as uq
from experiments.speed.peers.job import (
    CHAIN_LAYERS,
    CHAINS,
    DRAWS,
    ENSEMBLE_LAYERS,
    MEMBERS,
    Job,
    Rows,
    serve,
)


def fit(job: Job, rows: Rows) -> np.ndarray:
    half = job.steps // 2
    if job.method == "mcmc":
        method = uq.MCMC(chains=CHAINS, draws=DRAWS, warmup=half, thin=half // DRAWS)
        layers, activation = CHAIN_LAYERS, "relu"
    else:
        method, layers, activation = uq.Ensemble(members=MEMBERS), ENSEMBLE_LAYERS, "silu"
    model = uq.fit(
        rows.x,
        rows.y,
        method=method,
        network=uq.MLP(width=layers[0], depth=len(layers), activation=activation),
        training=uq.Training(
            steps=job.steps,
            batch_size=job.batch_size,
            learning_rate=job.learning_rate,
            validation_fraction=0,
        ),
        splits=uq.Splits(test_fraction=0, calibration_fraction=0),
        progress=False,
    )
    return model.predict(rows.new_x).log_prob(rows.new_y)


if __name__ == "__main__":
    uq.use_all_cores()
    uq.use_compile_cache()
    serve(fit)
