import dataclasses

import numpy as np
import pytest

from uqflax.engine.callbacks import Block, Listener
from uqflax.engine.loop import Runtime
from uqflax.studies import logs
from uqflax.studies.logs import LoggedRun, StudyLog

A, B = LoggedRun("a", {"seed": 0}), LoggedRun("b", {"seed": 1})
NAMES = ["0", "task 1/0", "task 2/0", "task 3/0"]  # Two folds of a, then b, then a filler.
BLOCK = Block("Training", 0, 1, 1, 1, 1.0, NAMES, {"loss": np.arange(4)})
OF_A, OF_B = {"0": 0, "task 1/0": 1}, {"0": 2}


@dataclasses.dataclass
class Plain(Listener):
    heard: list

    def start(self, run_id, config, workdir):
        self.heard.append(run_id)

    def block(self, block):
        self.heard.append(dict(zip(block.names, block.values["loss"], strict=True)))

    def finish(self, model):
        self.heard.append(model)


@dataclasses.dataclass
class Grouped(Plain):
    group: str | None = None
    name: str | None = None


def study(listener, workdir=None):
    """What the listener had heard by the end of training, and in all."""
    with StudyLog([listener], workdir, "test") as log:
        for each in log.watching(Runtime(), [A, A, B]).listeners:
            each.block(BLOCK)
        live = list(listener.heard)
        log.end(B, "model")
    return live, listener.heard


def test_one_listener_hears_whole_runs_in_turn():
    live, heard = study(Plain([]))
    assert live == [] and heard[1:] == [OF_B, "model"]


@pytest.mark.parametrize(("most", "blocks"), [(16, [OF_A, OF_B]), (1, [OF_A])])
def test_runs_of_a_group_are_live_and_those_left_open_fail(monkeypatch, most, blocks):
    monkeypatch.setattr(logs, "MOST_LIVE", most)
    live, heard = study(Grouped([]))
    assert live[len(blocks) :] == blocks and heard[-3:] == [OF_B, "model", None]


def test_scores_go_to_the_run_whose_first_task_they_are_of():
    class Scores(Plain):
        def scores(self, block, scores):
            self.heard.append((block.names, scores["test/nll"]))

    with StudyLog([listener := Scores([])], None, "test") as log:
        log.watching(Runtime(), [A, A, B])
        for task, name in enumerate(NAMES):
            log.scores(BLOCK._replace(names=[name]), {"test/nll": task})
        for run in A, B:
            log.end(run, None)
    assert (listener.heard[1::3], len(listener.heard)) == ([(["0"], 0), (["0"], 2)], 6)


def test_ids_are_those_of_the_work_directory(tmp_path):
    workdirs = [str(tmp_path / name) for name in ("s", "s/../s", "t")] + [None, None]
    ids = [tuple(study(Grouped([]), workdir)[0][:2]) for workdir in workdirs]
    assert ids[0] == ids[1] and len({each for pair in ids for each in pair}) == 8


def test_only_the_first_host_logs(monkeypatch):
    monkeypatch.setattr(logs, "is_first_host", lambda: False)
    assert study(Grouped([])) == ([], [])
