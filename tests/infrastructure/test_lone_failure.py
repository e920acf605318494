import sys

from tests.infrastructure.commands import line, write_data


def test_a_host_that_fails_alone_says_why_and_ends_the_other(machine):
    write_data(machine.root)
    hosts = "--coordinator=127.0.0.1:8476", "--processes=2"
    command = sys.executable, "-m", "uqflax", *line("sweep", machine.root), *hosts
    first = machine.start(*command, "--process=0")
    second = machine.call(*command, "--process=1", "--data=absent.csv")
    assert second.returncode == 2 and "Cannot read absent.csv" in second.stderr
    assert first.wait(900) == 1
    assert "uqflax: A host or a device has failed" in next(machine.root.glob("*.log")).read_text()
