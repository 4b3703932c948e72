"""What large requests cost the render service, and what they cost the small ones that arrive meanwhile.

    python benchmarks/render_large.py [QWEN3_NAME_OR_DIR]

Each request goes to a new server, so that the peak memory is its own. It reads Linux's /proc.
"""

import json
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from render import Server, Workload, bodies, passages, started

MASKS = ["loss_mask", "content_mask", "message_spans"]


def requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    def said(text: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": text}]}

    for tokens in (250_000, 1_000_000):
        conversation = json.loads(next(bodies(Workload("", tokens, tokens // 500, 1), passages())))
        yield f"{tokens:,} tokens", "/render", conversation
        yield "the same with all masks", "/render", conversation | {"include": MASKS}
    yield "1,000,000 ids", "/parse", {"token_ids": [9707, 1879] * 500_000}
    yield "a header and 64,000 newlines", "/parse", {"token_ids": [151644, 77091, *[198] * 64_000]}
    yield "10 MB of words", "/render", said(" something" * 1_000_000)
    yield "10 MB of one letter", "/render", said("a" * 10_000_000)
    yield "30 MB of digits", "/render", said("1" * 30_000_000)
    yield "15 MB in runs just under the limit", "/render", said(("a" * 1_000_000 + " ") * 15)


def memory(server: Server, field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    return int(kilobytes) / 1000


def soak(model: str) -> Iterator[float]:
    """Words that never come again fill every cache."""
    letters, rng = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     ", dtype=np.uint8), np.random.default_rng(0)
    with started("-m", "tokenwire.cli", "serve", "render", f"--model={model}") as server:
        for count in range(1, 4001):
            message = {"role": "user", "content": rng.choice(letters, 100_000).tobytes().decode()}
            server.http.post("/render", json={"messages": [message]}).raise_for_status()
            if count % 500 == 0:
                yield memory(server, "VmRSS")


def main(model: str) -> None:
    print("| request | route | status | seconds | MB over idle | slowest small request, ms |")
    print("|---" * 6 + "|")
    for name, path, body in requests():
        content, waits = json.dumps(body).encode(), []
        with (
            started("-m", "tokenwire.cli", "serve", "render", f"--model={model}") as server,
            ThreadPoolExecutor() as pool,
        ):
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
            idle = memory(server, "VmRSS")
            large = pool.submit(httpx.post, server.http.base_url.join(path), content=content, timeout=120)
            while not large.done():
                reply = server.http.post("/render", json={"messages": [{"role": "user", "content": "Hi"}]})
                waits.append(reply.raise_for_status().elapsed.total_seconds())
                time.sleep(0.01)
            reply, peak = large.result(), memory(server, "VmHWM") - idle
        figures = f"{reply.status_code} | {reply.elapsed.total_seconds():.2f} | {peak:.0f} | {max(waits) * 1000:.0f}"
        print(f"| {name} | `{path}` | {figures} |", flush=True)
    print("\nMB resident after each 50 MB of random words:", ", ".join(f"{size:.0f}" for size in soak(model)))


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "Qwen/Qwen3-0.6B")
