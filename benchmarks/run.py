"""Prints the tables of docs/performance.md."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys

from benchmarks import cases, pretrained, tables
from benchmarks.tables import training

TABLES = [module.name for module in pkgutil.iter_modules(tables.__path__)]
MODELS = [*cases.NAMES, *pretrained.MODELS, *training.NAMES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[], help="default: all")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow's default on x86 servers.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if len(arguments.tables) > 1:
        # TensorFlow's and JAX's devices and threads can be set up only once in a process.
        chosen = ["--models", *arguments.models] if arguments.models else []
        command = [sys.executable, "-m", "benchmarks.run", *chosen, "--tables"]
        sys.exit(max([subprocess.call([*command, name]) != 0 for name in arguments.tables]))

    table = importlib.import_module(f"{tables.__name__}.{arguments.tables[0]}")
    own = getattr(table, "NAMES", cases.NAMES)
    if names := [name for name in arguments.models or own if name in own]:
        table.run(names)


if __name__ == "__main__":
    main()
