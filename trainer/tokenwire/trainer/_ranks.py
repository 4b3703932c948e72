"""The trainer's processes. Rank 0 runs the loop and speaks to the services; the others repeat its learner's calls."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from tokenwire.core import TokenwireError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_COLLECTIVE_DEADLINE = timedelta(minutes=30)
_CALL_DEADLINE = timedelta(days=30)  # rank 0's own waits have deadlines, and its death breaks the connection


class Ranks:
    """One process, unless torchrun has started several."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        cuda = torch.cuda.is_available()
        self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if cuda else torch.device("cpu")
        self._backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        self._lock, self._out_of_step = threading.Lock(), False
        if self.size > 1:
            self._select_device()
            dist.init_process_group(self._backend, timeout=_COLLECTIVE_DEADLINE)
            self._calls = dist.new_group(backend="gloo", timeout=_CALL_DEADLINE)

    def ensure_group(self) -> None:
        """FSDP needs one also for a single process."""
        if not dist.is_initialized():
            dist.init_process_group(self._backend, store=dist.HashStore(), rank=0, world_size=1)

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    @contextmanager
    def calling(self, function: Callable[..., Any] | str, *arguments: Any) -> Iterator[None]:
        """While rank 0 is inside, the others run a function that makes their object, or a method of that by name."""
        with self._lock:
            self._select_device()
            if self._out_of_step:
                raise RuntimeError("The ranks are out of step, after an error on one of them.")
            try:
                if self.size > 1 and self.rank == 0:
                    dist.broadcast_object_list([(function, arguments)], group=self._calls)
                yield
            except BaseException as error:
                # The others may still wait inside this call, and would never hear of the next.
                self._out_of_step = self.size > 1 and not isinstance(error, TokenwireError)
                raise

    def follow(self) -> None:
        """What the other ranks do, until rank 0 closes."""
        for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 gets them too, and needs us for its checkpoint
            signal.signal(number, signal.SIG_IGN)
        target = None
        while True:
            received: list[Any] = [None]
            dist.broadcast_object_list(received, group_src=0, group=self._calls)
            function, arguments = received[0]
            if function == "":
                dist.destroy_process_group()
                return
            with suppress(TokenwireError):  # every rank has raised it, and rank 0 decides what follows
                if isinstance(function, str):
                    getattr(target, function)(*arguments)
                else:
                    target = function(self, *arguments)

    def close(self) -> None:
        """For rank 0, once no call is under way."""
        if self.size > 1:
            with suppress(RuntimeError), self.calling(""):  # unless a rank has failed
                dist.destroy_process_group()

    def _select_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # each thread has its own


class _OnRanks(Protocol):
    @property
    def ranks(self) -> Ranks: ...


_Self = TypeVar("_Self", bound=_OnRanks)


def collective(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], _Result]:
    """A method that all ranks run together, one at a time. It takes positional arguments, and calls no other."""

    @wraps(method)
    def on_all(self: _Self, *arguments: Any) -> _Result:
        with self.ranks.calling(method.__name__, *arguments):
            return cast(Callable[..., _Result], method)(self, *arguments)

    return cast(Callable[Concatenate[_Self, _Arguments], _Result], on_all)
