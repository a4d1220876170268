"""Prints the tables of docs/performance.md."""

import argparse
import importlib
import os
import pkgutil
import subprocess
import sys

from benchmarks import tables

TABLES = [module.name for module in pkgutil.iter_modules(tables.__path__)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--models", nargs="+", default=[], help="default: all")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if len(arguments.tables) > 1:
        # TensorFlow's and JAX's devices and threads can be set up only once in a process.
        chosen = ["--models", *arguments.models] if arguments.models else []
        command = [sys.executable, "-m", "benchmarks.run", *chosen, "--tables"]
        sys.exit(max([subprocess.call([*command, name]) != 0 for name in arguments.tables]))

    from benchmarks.cases import NAMES

    if unknown := set(arguments.models) - set(NAMES):
        parser.error(f"unknown model {min(unknown)}; choose from {', '.join(NAMES)}")
    table = importlib.import_module(f"{tables.__name__}.{arguments.tables[0]}")
    table.run(arguments.models or list(NAMES))


if __name__ == "__main__":
    main()
