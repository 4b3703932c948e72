"""What a bad body costs a policy, and how long /health waits meanwhile.

    python benchmarks/bad_bodies.py [NAME_OR_DIR [embedded|vllm]]

Once it has loaded, the server may grow by 500 MB and no more. It reads Linux's /proc.
"""

import json
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from render import started
from render_large import memory

CAP_BYTES = 500 * 10**6
GENERATE = "/inference/v1/generate"


def requests(engine: str) -> Iterator[tuple[str, str, str, bytes]]:
    def generate(**fields: object) -> bytes:
        return json.dumps({"token_ids": [1], "sampling_params": {}} | fields).encode()

    def push(header: object) -> bytes:
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text

    floats = [0.5] * 10**6
    yield "1M floats in `token_ids`", "POST", GENERATE, generate(token_ids=floats)
    yield "4M floats in `model`", "POST", GENERATE, generate(model=floats * 4)
    yield "1M floats in `stop_token_ids`", "POST", GENERATE, generate(sampling_params={"stop_token_ids": floats})
    yield "2M ids, past the context", "POST", GENERATE, generate(token_ids=[1] * 2 * 10**6)
    yield "1M unknown keys", "POST", GENERATE, generate(**dict.fromkeys(map(str, range(10**6))))
    yield "1M floats in `tokens`", "POST", "/detokenize", json.dumps({"tokens": floats}).encode()
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    yield "a push with a 30 MB header", "PUT", "/weights/v1", push(dict.fromkeys(map(str, range(460_000)), entry))
    yield "the same with 1 MB", "PUT", "/weights/v1", push(dict.fromkeys(map(str, range(15_000)), entry))
    if engine == "vllm":
        yield "1M floats in `prompt`", "POST", "/v1/completions", json.dumps({"prompt": floats}).encode()
        yield "1M floats in `messages`", "POST", "/v1/chat/completions", json.dumps({"messages": floats}).encode()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", engine: str = "embedded") -> None:
    command = ["-m", "tokenwire.cli", "serve", "policy", f"--model={model}", f"--engine={engine}"]
    with started(*command) as server, ThreadPoolExecutor() as pool, httpx.Client(timeout=120) as http:
        server.http.get("/v1/models", timeout=600).raise_for_status()
        process = server.process
        cap = process.memory_info().vms + CAP_BYTES
        resource.prlimit(process.pid, resource.RLIMIT_AS, (cap, cap))
        print("| body | status | seconds | MB over idle | slowest /health, ms |")
        print("|---" * 5 + "|")
        for name, method, path, body in requests(engine):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
            idle = memory(server, "VmRSS")
            sent = pool.submit(http.request, method, server.http.base_url.join(path), content=body)
            waits: list[float] = []
            while not (sent.done() and waits):
                waits.append(server.http.get("/health").raise_for_status().elapsed.total_seconds())
                time.sleep(0.005)
            reply = sent.result()
            peak = memory(server, "VmHWM") - idle
            seconds = reply.elapsed.total_seconds()
            print(
                f"| {name} | {reply.status_code} | {seconds:.2f} | {peak:.0f} | {max(waits) * 1000:.0f} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
