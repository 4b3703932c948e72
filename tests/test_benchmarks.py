"""The benchmarks that are meant for another machine still run."""

import re
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def test_gpu_benchmark_runs_every_part_at_its_tiny_size():
    command = [sys.executable, BENCHMARKS / "gpu.py", "--size=tiny", "--minutes=20"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1300)
    assert result.returncode == 0, result.stdout + result.stderr
    for trainer in ("tokenwire, defaults", "TRL, micro-batches of 8", "plain transformers, padded"):
        assert re.search(rf"^\| {trainer} \| [1-9][\d,]* \|", result.stdout, re.MULTILINE)
    for part in ("from a padded float32 one", "was found in", "A whole step on embedded", "times the best of TRL's"):
        assert part in result.stdout
