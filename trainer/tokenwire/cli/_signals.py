"""Ctrl-C, SIGTERM and a closed terminal all unwind the stack, so that clean-up runs."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, NoReturn

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupted(SystemExit):
    """Of all exceptions, only a SystemExit gets past both asyncio's transports and typer."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = signal


def _interrupt(number: int, _: object) -> NoReturn:
    raise Interrupted(number)


def interrupt_on_signals(handler: Any = _interrupt) -> None:
    for number in _SIGNALS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps its meaning
            signal.signal(number, handler)


def run_interruptibly(work: Coroutine[Any, Any, None], runner: asyncio.Runner | None = None) -> None:
    """`asyncio.run`, or that of `runner`, where a signal cancels `work` at its next wait.

    Only a second signal raises on the spot, since that can land in the middle of asyncio's own bookkeeping.
    """
    received: list[int] = []

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def stop(number: int, _: object) -> None:
            received.append(number)
            loop.call_soon_threadsafe(task.cancel)
            interrupt_on_signals()

        interrupt_on_signals(stop)
        try:
            await work
        finally:
            interrupt_on_signals()

    try:
        (runner or asyncio).run(main())
    except (asyncio.CancelledError, Exception):  # a library may have wrapped the interruption in an error of its own
        if not received:
            raise
    if received:
        raise Interrupted(received[0])
