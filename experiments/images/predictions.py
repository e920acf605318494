"""What each model says of each image, kept as the study's steps."""

import functools

import numpy as np
import pandas as pd

import uqflax as uq
from experiments.images.fits import ENSEMBLE, Recipe
from experiments.images.sets import CALIBRATION, LEVELS, SHIFTED_IMAGES, Data, Images, Sets, digest
from experiments.study import Study

ALL_NETWORKS = -1  # the ensemble's value in the column `network`


def predict_all(study: Study, data: Data) -> dict[tuple[str, int], pd.DataFrame]:
    """By method and network, what `by_image` gives."""
    recipe, fits = Recipe.of(study.is_quick), study.directory / "fits"
    settings = recipe, LEVELS, SHIFTED_IMAGES, digest(data.train.x, data.test.x, data.unseen)
    ensemble = functools.cache(lambda: recipe.fit_ensemble(data.train, fits / ENSEMBLE))

    @functools.cache
    def sets() -> Sets:
        return data.sets() | {(CALIBRATION, 0): data.train.take(ensemble().rows.calibration)}

    def of_ensemble() -> pd.DataFrame:
        frame = by_image(ensemble(), sets())
        # The flag rests on the training images alone, so it is the same for every method.
        flags = np.concatenate([ensemble().extrapolating(x) for x, _ in sets().values()])
        return frame.assign(extrapolating=np.tile(flags, 2))

    def of_one(method: uq.Method, index: int, step: str) -> pd.DataFrame:
        model = recipe.fit_around(ensemble().networks()[index], method, data.train, fits / step)
        return by_image(model, sets())

    found = {(ENSEMBLE, ALL_NETWORKS): study.step(ENSEMBLE, settings, of_ensemble)}
    for index in range(recipe.members):
        for name, method in recipe.methods_of_one_network.items():
            step = f"{name.lower().replace(' ', '_')}_{index}"
            compute = functools.partial(of_one, method, index, step)
            found[name, index] = study.step(step, settings, compute)
    return found


def by_image(model: uq.Model, sets: Sets) -> pd.DataFrame:
    """A row for each image of each set, without the model's temperature and then with it.

    `label` is the true class's index, or -1. `p_0`, `p_1`, ... are the classes' probabilities.
    """
    tempered = model.predict(np.concatenate([x for x, _ in sets.values()]))

    def labels(images: Images) -> np.ndarray:
        names = [None] * len(images.x) if images.y is None else images.y
        return pd.Index(tempered.classes).get_indexer(names)

    images = pd.concat(
        pd.DataFrame({"set": name, "level": float(level), "label": labels(images)})
        for (name, level), images in sets.items()
    ).reset_index(names="image")
    frames = [
        images.assign(
            is_tempered=p is tempered,
            temperature=model.temperature[0] if p is tempered else 1.0,
            entropy=p.entropy,
            mutual_information=p.mutual_information if p.draws > 1 else np.nan,
        ).join(pd.DataFrame(p.probs).add_prefix("p_"))
        for p in (tempered.uncalibrated(), tempered)
    ]
    return pd.concat(frames, ignore_index=True)
