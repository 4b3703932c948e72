"""What this machine can run. It imports neither torch nor vLLM, which take seconds."""

import os
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

from tokenwire.core import InputError
from tokenwire.core._engines import EngineName

VLLM_VARIABLE = "TOKENWIRE_VLLM"


def gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        present = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return present
    # CUDA reads the list up to its first entry that is no device, such as -1.
    names = (name.strip() for name in visible.split(","))
    return list(takewhile(lambda name: name in present or name.startswith(("GPU-", "MIG-")), names))


def vllm_command() -> list[str]:
    given = os.environ.get(VLLM_VARIABLE, "").strip()
    try:
        words = [given] if shutil.which(given) else shlex.split(given) or ["vllm"]
    except ValueError as error:
        raise InputError(f"{VLLM_VARIABLE} is not a command line: {error}. Quote it as for a shell.") from None
    # Beside this Python too, for a virtual environment that is not activated.
    program = shutil.which(words[0]) or shutil.which(words[0], path=Path(sys.executable).parent)
    if program:
        return [program, *words[1:]]
    if given:
        raise InputError(f"{VLLM_VARIABLE} names {words[0]}, which is not a command.")
    raise InputError(f"There is no vllm command. Install tokenwire[vllm], or name a command in {VLLM_VARIABLE}.")


def pick_engine(wanted: EngineName) -> tuple[EngineName, str]:
    """The engine, and a sentence that says which and why."""
    if wanted == "vllm":
        vllm_command()
    if wanted != "auto":
        return wanted, f"the engine is {wanted}"
    if not gpus():
        return "embedded", "the engine is embedded, because there is no GPU"
    try:
        vllm_command()
    except InputError:
        if os.environ.get(VLLM_VARIABLE):
            raise
        return "embedded", "the engine is embedded, because vLLM is not installed"
    return "vllm", "the engine is vllm, because it and a GPU are present"
