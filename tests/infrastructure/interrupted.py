"""`uqflax`, but its first attempt in $PLACE stops in training: python -m THIS COMMAND FLAGS...

There it waits for a signal, or with KILL set it dies. Each host counts its blocks in a file.
"""

import os
import signal
import sys
import time
from pathlib import Path

import jax

from uqflax.cli.main import run
from uqflax.engine.checkpoints import Checkpoints


def counting(is_due, place, stop_at=None):
    def count(checkpoints, *arguments, **named):

        with (blocks := place / f"blocks-{jax.process_index()}").open("a") as file:
            file.write(".")
        if len(blocks.read_text()) == stop_at:
            if "KILL" in os.environ:
                checkpoints.close()
                signal.raise_signal(signal.SIGKILL)
            (place / f"waiting-{jax.process_index()}").touch()
            while not checkpoints._signal:
                time.sleep(0.1)
        return is_due(checkpoints, *arguments, **named)

    return count


if __name__ == "__main__":
    block = 17 if sys.argv[1] == "compare" else 6  # Its first method is saved by then.
    Checkpoints.is_due = counting(Checkpoints.is_due, Path(os.environ["PLACE"]), block)
    run()
