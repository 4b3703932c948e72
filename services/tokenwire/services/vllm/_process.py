"""vLLM's processes, which end with this one however that ends."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tokenwire.core import ServiceError

_STOP_SECONDS = 3
# Its input closes when this process ends, also by SIGKILL. vLLM's workers would otherwise keep their GPUs.
_WATCHDOG = 'read group; read _; [ -z "$group" ] || kill -KILL "-$group" 2>/dev/null; rm -rf "$0"'


class VllmProcess:
    def __init__(self) -> None:
        self.home = Path(tempfile.mkdtemp(prefix="tokenwire-"))  # only this user can reach the socket in it
        self._watchdog = subprocess.Popen(
            ["sh", "-c", _WATCHDOG, self.home], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._vllm: subprocess.Popen[bytes] | None = None

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        assert self._watchdog.stdin is not None
        if self._watchdog.stdin.closed:
            raise ServiceError("The service has stopped.")
        self._vllm = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        self._watchdog.stdin.write(b"%d\n" % self._vllm.pid)
        return self._vllm

    def stop(self) -> None:
        if self._vllm is not None:
            self._vllm.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._vllm.wait(_STOP_SECONDS)
        self._watchdog.communicate()
