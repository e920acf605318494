"""What surrounds the loop during one fit: the hardware, listeners and checkpoints."""

import dataclasses
from collections.abc import Callable, Sequence

from uqflax.engine.checkpoints import Checkpoints
from uqflax.engine.layout import Hardware
from uqflax.engine.listeners import Listener

# Told the activity, the work done and the work in all.
Progress = Callable[[str, int, int], None]


@dataclasses.dataclass
class Runtime:
    """Methods only hand it on to the loop. The default runtime is silent, and saves nothing."""

    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    listeners: Sequence[Listener] = ()
    checkpoints: Checkpoints | None = None
    progress: Progress = lambda *_: None
    runs: int = 0  # of the loop so far, which names their checkpoints
    stages: int = 0  # A run has several if its replicas do not fit in memory together.
    steps: int = 0  # in the stages so far
