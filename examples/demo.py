"""Optimize a small frozen MobileNet with the command, leaving the files in build/demo."""

import subprocess
import sys
from pathlib import Path

import small_mobilenet


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    source, output = folder / "mobilenet.pb", folder / "mobilenet_optimized.pb"
    source.write_bytes(small_mobilenet.build().SerializeToString())
    arguments = ["optimize", str(source), "-o", str(output), "--fetch", small_mobilenet.OUTPUT]
    arguments += "--report", str(folder / "report.html")
    print("$ graphwright", *arguments, flush=True)
    return subprocess.call([sys.executable, "-m", "graphwright", *arguments])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")))
