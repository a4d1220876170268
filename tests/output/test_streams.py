"""A full or closed standard output or error."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("models")

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def shell(line, **settings):
    line = f'"{sys.executable}" -m graphwright {line}'
    done = subprocess.run(line, shell=True, stderr=subprocess.PIPE, text=True, **settings)
    return done.returncode, done.stderr


@needs_full_device
@pytest.mark.parametrize("line", ["--help", "inspect in", "run in --inputs x.npz -o y.npz"])
def test_a_full_output_is_an_error_that_does_not_stop_the_work(line):
    np.savez("x.npz", x=np.float32(0))
    message = "error: cannot write to standard output: No space left on device\n"
    assert shell(f"{line} >/dev/full") == (1, message)
    assert Path("y.npz").exists() == ("y.npz" in line)


def test_a_reader_that_has_left_ends_the_command_quietly():
    np.savez("x.npz", x=np.float32(0))
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        assert shell(f"run in --inputs x.npz --steps {10**9}", stdout=pipe) == (1, "")


@pytest.mark.parametrize(
    "redirection", ["<&- >&- 2>&-", pytest.param("2>/dev/full", marks=needs_full_device)]
)
def test_the_status_does_not_depend_on_who_listens(redirection):
    assert shell(f"optimize in -o new --set remapping=ON {redirection}") == (0, "")
    assert Path("new/saved_model.pb").is_file()
    assert shell(f"optimize absent -o new {redirection}") == (2, "")
