"""Divides a machine's GPUs among the trainer and the servers that `run` starts."""

from collections.abc import Sequence
from dataclasses import dataclass

_ALL_SERVERS = 0.9  # of a GPU's memory, as vLLM has it by default
_BESIDE_TRAINER = 0.35  # the trainer has float32 weights, gradients and two moments: 16 bytes to a server's 2


@dataclass(frozen=True)
class Place:
    """`memory` is the share of the GPU that a server may fill."""

    gpu: str
    memory: float


@dataclass(frozen=True)
class Placement:
    trainer: str
    policies: list[Place]
    teachers: list[Place]


def alone(gpu: str) -> Place:
    return Place(gpu, _ALL_SERVERS)


def place(gpus: Sequence[str], teachers: int = 0) -> Placement:
    """The trainer takes one GPU and each teacher one. The rest are policy replicas. With too few, servers share."""
    trainer, *spare = gpus
    whole = _ALL_SERVERS if spare else _BESIDE_TRAINER
    spare = spare or [trainer]
    policies = max(len(spare) - teachers, 1)
    chosen = [spare[index % len(spare)] for index in range(policies + teachers)]
    places = [Place(gpu, round(whole / chosen.count(gpu), 3)) for gpu in chosen]
    return Placement(trainer, places[:policies], places[policies:])
