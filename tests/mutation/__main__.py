"""Runs many seeds, and prints each one that ends in a traceback or a failed pass."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import tests.conftest  # noqa: F401 (sets up TensorFlow before it is imported)
from tests.differential.__main__ import seed_range
from tests.mutation import models
from tests.mutation.trial import attempt


def main():
    parser = argparse.ArgumentParser("python -m tests.mutation", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default="0:1000", help="N, or START:STOP")
    parser.add_argument("models", nargs="*", type=Path, help="more models, to take their turns")
    arguments = parser.parse_args()
    failed, refused = [], 0
    with TemporaryDirectory() as folder:
        paths = [*models.build(Path(folder)), *arguments.models]
        for seed in arguments.seeds:
            print(f"seed {seed}", end="\r", file=sys.stderr)
            outcome = attempt(paths[seed % len(paths)], seed)
            refused += outcome.is_refused
            if outcome.fault:
                failed.append(seed)
                print(outcome.description, outcome.fault, sep="\n", flush=True)
    print(f"{len(arguments.seeds)} mutants, {refused} refused; failing seeds: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
