"""What the parts of `gpu.py` share: the model, the batches, and how a rate is taken."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workloads import SIZES, Rollout, count_tokens, qwen3_config, random_model, rollouts

LR = 1e-6


@dataclass(frozen=True)
class Job:
    size: str
    engine: str
    folder: Path

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def on_gpu(self) -> bool:
        """A GPU computes in bfloat16 over float32 weights, and a CPU in float32."""
        return self.device.type == "cuda"

    @property
    def vocab_size(self) -> int:
        return SIZES[self.size]["vocab_size"]

    @property
    def shrink(self) -> int:
        return 40 if self.size == "tiny" else 1

    def model(self) -> Any:
        """In float32, on the device."""
        with self.device:
            return random_model(qwen3_config(self.size))

    def batches(self, workload: str, steps: int) -> list[list[Rollout]]:
        """Every trainer gets the same ones, and each has new lengths."""
        return [rollouts(workload, self.vocab_size, seed, self.shrink) for seed in range(steps)]

    def now(self) -> float:
        """The time once the device has done all that is queued."""
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def forget_peak(self) -> None:
        if self.on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def record_rate(
        self, trainer: str, workload: str, batches: Sequence[list[Rollout]], seconds: Sequence[float]
    ) -> None:
        """The first step is left out. No seconds mean that memory ran out."""
        rate = sum(map(count_tokens, batches[1:])) / sum(seconds[1:]) if seconds else 0
        gib = torch.cuda.max_memory_allocated() / 2**30 if self.on_gpu else None
        self.record(trainer=trainer, workload=workload, rate=rate, gib=gib)

    def record(self, **row: Any) -> None:
        print(row, flush=True)
        with (self.folder / "rows.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
