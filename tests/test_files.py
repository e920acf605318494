import errno
import os

import pytest

from uqflax.engine.callbacks import Block, LocalLog
from uqflax.errors import UqflaxWarning
from uqflax.files import LOCK, Directory, save_file


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_what_a_killed_job_left_does_not_keep_it_out(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    (tmp_path / LOCK).write_text("1\nanother-node\n")
    with pytest.warns(UqflaxWarning, match="no file locks"), Directory(tmp_path).locked() as saved:
        saved.save({"a.csv": "a"})
        save_file(tmp_path / "b.csv", "b", overwrite=False)
    assert [(tmp_path / name).read_text() for name in ("a.csv", "b.csv")] == ["a", "b"]


@pytest.mark.slow
def test_a_busy_bucket_ends_no_training_and_loses_no_line_of_the_log(tmp_path, monkeypatch):
    from gcsfs.retry import HttpError

    def busy(*_):
        raise HttpError({"code": 429, "message": "Too many requests"})

    log, block = LocalLog(tmp_path / "log"), Block("Training", 0, 1, 2, 1, 1.0, [], {})
    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "open", busy)
        log.block(block)
    log.block(block)
    assert len((tmp_path / "log").read_text().splitlines()) == 2
