"""An emulator of star clusters, from the 600 simulations that come with uqflax.

uqflax fit --config=configs/nbody.py --workdir=runs/nbody

About 25 s on 2 cores. The joint held-out NLL is -2.7, and the verdict is pass.
"""

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.data = "example:nbody"
    config.target = ("core_radius", "half_mass_radius", "bound_fraction")
    config.log_targets = ("core_radius", "half_mass_radius")
    config.support = ("bound_fraction=:1",)  # Many clusters lose no star.
    config.effort = "quick"  # The default scores much the same here.
    config.seed = 0
    return config
