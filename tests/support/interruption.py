"""Saves a model again and again, stopping each time at a later file operation.

It runs as a process of its own, as one that has loaded TensorFlow cannot fork.
"""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import graphwright
from graphwright.support import output

_MODULES = ("posix", "fcntl", "io", "_io")
_FUNCTIONS = {
    *("open", "mkdir", "rename", "replace", "unlink", "rmdir", "fsync", "flock", "sendfile"),
    *("chmod", "chown", "utime", "setxattr", "removexattr"),
}
_METHODS = ("write", "writelines", "__exit__")


def interrupted(how, source, start, name):
    """Copies of the folder `start`, in which saving to `name` was stopped, each one step later.

    `how` is "kill" or "fail". With "recover", it is the recovery from a kill that is killed.
    """
    line = [sys.executable, "-m", __name__, how, source, start, name]
    done = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return [Path(line) for line in done.stdout.splitlines()]


def _is_file_operation(function):
    if function.__name__ in _METHODS:
        return type(function.__self__).__module__ == "_io"
    return function.__name__ in _FUNCTIONS and function.__module__ in _MODULES


def _stops(work, step, how):
    """Runs `work` in a child, and says whether it got as far as that step."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 3, -signal.SIGKILL)
        return status != 0
    steps = itertools.count()

    def on_call(frame, event, function):
        if event == "c_call" and _is_file_operation(function) and next(steps) == step:
            if how != "fail":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.setprofile(on_call)
    try:
        work()
    except graphwright.GraphwrightError as error:
        assert "No space left on device" in str(error)
    os._exit(3 if next(steps) > step else 0)


def _main(how, source, start, name):
    result = graphwright.optimize(source)
    for step in itertools.count():
        copy = shutil.copytree(start, f"{start}.{how}.{step}", symlinks=True)
        work = output.recover if how == "recover" else result.save
        if not _stops(lambda: work(f"{copy}/{name}"), step, how):  # noqa: B023
            return
        print(copy, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
