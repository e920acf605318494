"""What a scientist might use instead. Each maps standardised rows to test means and sds."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

Normal = tuple[np.ndarray, np.ndarray]
MOST_TREES, PATIENCE = 2000, 100


def gaussian_process(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Normal:
    """Exact, with a Matérn 5/2 kernel and a length for each input, by marginal likelihood."""
    smooth = kernels.Matern(np.full(x.shape[1], 3.0), (1e-2, 1e3), nu=2.5)
    kernel = kernels.ConstantKernel() * smooth + kernels.WhiteKernel(0.1, (1e-6, 10))
    return GaussianProcessRegressor(kernel).fit(x, y).predict(new, return_std=True)


def ngboost(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> Normal:
    """As in Duan et al. 2020: a fifth of the rows choose how many trees, and then all refit."""
    from ngboost import NGBRegressor

    order = np.random.default_rng(0).permutation(len(y))
    held, rest = np.split(order, [len(y) // 5])
    trial = NGBRegressor(n_estimators=MOST_TREES, verbose=False, random_state=0)
    trial.fit(x[rest], y[rest], x[held], y[held], early_stopping_rounds=PATIENCE)
    whole = NGBRegressor(n_estimators=trial.best_val_loss_itr + 1, verbose=False, random_state=0)
    fitted = whole.fit(x, y).pred_dist(new).params
    return fitted["loc"], fitted["scale"]


PEERS = {"gaussian-process": gaussian_process, "ngboost": ngboost}
