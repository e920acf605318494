import json

import numpy as np
import pytest
from etils import epath

from uqflax.engine.callbacks import Block, LocalLog


def block(step):
    return Block("Training", 0, step, 9, step, 1.0, ["0", "1"], {"loss": np.array([1, np.nan])})


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("appends", [True, False])
def test_a_resumed_log_keeps_its_lines(tmp_path, monkeypatch, appends):
    path = epath.Path(tmp_path / "log.jsonl")
    if not appends:  # as gcsfs has it
        plain = type(path).open
        monkeypatch.setattr(type(path), "open", lambda p, m, **k: plain(p, m.replace("a", "w")))
    for step in (1, 2):
        log = LocalLog(path, appends)
        log.block(block(step))
        log.finish(None)
    assert [line["step"] for line in read(path)] == [1, 2]
    assert read(path)[0]["values"] == {"loss": [1, None]}


def test_lines_that_cannot_be_written_wait(tmp_path):
    log = LocalLog(path := epath.Path(tmp_path / "late/log.jsonl"))
    log.block(block(1))
    path.parent.mkdir()
    log.block(block(2))
    assert [line["step"] for line in read(path)] == [1, 2]
