"""Runs the command in this process, which is far quicker than starting one."""

import contextlib
import gc
import io
import sys
from typing import NamedTuple

from graphwright import cli


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def graphwright(*arguments):
    out, err, original = io.StringIO(), io.StringIO(), sys.argv
    sys.argv = ["graphwright", *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            cli.main()
    except SystemExit as stop:
        return Finished(stop.code, out.getvalue(), err.getvalue())
    finally:
        sys.argv = original
        gc.unfreeze()
        gc.enable()
    raise AssertionError("the command always exits")
