"""How a run names its weights to the policy server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Versions:
    """Version 0 is the initial model, and step n publishes n. A name has the run in it, so no other run's passes."""

    run_id: str

    def name(self, number: int) -> str:
        return f"{self.run_id}:{number}"

    def number(self, name: str) -> int:
        return int(name.removeprefix(f"{self.run_id}:"))
