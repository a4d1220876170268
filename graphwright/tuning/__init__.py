"""Makes the choices that depend on the machine by measuring them. See docs/tuning.md."""

from graphwright.tuning.search import Attempt, Tuned, tune

__all__ = ["Attempt", "Tuned", "tune"]
