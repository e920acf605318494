# SHIM FILE
# ruff: noqa
from uqflax.engine.task import Batch, Recipe, Replica, Task, replicate, split_by_task as by_task
from uqflax.engine.feed import DeviceData, fill_missing
