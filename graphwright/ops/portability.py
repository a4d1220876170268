"""What an op needs beyond a stock runtime on a CPU."""

from __future__ import annotations

import enum
import re


class Requirement(enum.Enum):
    """Why an op is not portable. Each value completes a message."""

    PYTHON = "it calls Python"
    INTERNAL = "it is internal to TensorFlow"
    TENSORFLOW = "only TensorFlow's own kernels run it"
    NVIDIA = "it needs an NVIDIA GPU"
    XLA = "it needs XLA"
    TPU = "it needs a TPU"
    PEERS = "it needs its peers on other devices"


_PATTERNS = {
    Requirement.PEERS: r"Collective.*",
    Requirement.TPU: r".*TPU.*|CrossReplicaSum",
    Requirement.XLA: r"Xla.*",
    Requirement.NVIDIA: r"(Cudnn|Nccl).*",
    Requirement.TENSORFLOW: r"(Block(LSTM|GRU)|(LSTM|GRU)BlockCell).*",
    Requirement.INTERNAL: r"_(?!Arg$|Retval$).*",
    Requirement.PYTHON: r"(Eager)?PyFunc.*",
}


def requirement(name: str) -> Requirement | None:
    """Find what the op of this name needs, if anything."""
    return next((need for need, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), None)
