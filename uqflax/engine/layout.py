# SHIM FILE
# ruff: noqa
from uqflax.engine.mesh import (
    CPU_MAX_CHUNK,
    Cost,
    Hardware,
    Layout,
    choose_data_axis,
    plan,
    mesh_for,
)
