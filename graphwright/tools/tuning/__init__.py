"""Makes the choices that depend on the machine by measuring them. See docs/serving.md."""

from graphwright.tools.tuning.search import Tuned, TuningAttempt, tune

__all__ = ["Tuned", "TuningAttempt", "tune"]
