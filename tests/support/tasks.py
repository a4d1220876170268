"""Tasks for a worker pool. A worker imports this module, so it stays light."""

import time


def hoard(size, marker):
    """Holds that many bytes, makes the marker, and waits until it is gone."""
    kept = b"x" * size
    marker.touch()
    while marker.exists():
        time.sleep(0.01)
    return len(kept)
