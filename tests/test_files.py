import errno
import os

import pytest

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
