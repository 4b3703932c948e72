"""The training loop. Long computations run in a thread, so that sampling and the pool's heartbeats go on."""

import asyncio
from asyncio import to_thread
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenwire.clients import PolicyPool, Push
from tokenwire.core import MismatchError, NoSignalError, TokenwireError
from tokenwire.core._logs import say
from tokenwire.learner import Learner, Update
from tokenwire.recipe import Recipe
from tokenwire.rollouts._collector import Collector
from tokenwire.rollouts._evaluation import compare, evaluate
from tokenwire.rollouts._results import Batch
from tokenwire.trainer._checkpoints import Checkpoints
from tokenwire.trainer._export import export
from tokenwire.trainer._folder import RunFolder
from tokenwire.trainer._readback import ReadBack
from tokenwire.trainer._report import Reporter
from tokenwire.trainer._token_views import record_token_views


@dataclass(kw_only=True)
class Loop:
    """`step` is the last one whose update is in the weights, and `state` is the collector's after its batch."""

    recipe: Recipe
    files: Path
    folder: RunFolder
    rollouts: Collector
    learner: Learner
    policy: PolicyPool
    read_back: ReadBack
    report: Reporter
    turns: bool
    """Whether the policy sleeps during each update, and so lends its share of the GPU."""
    step: int
    state: Mapping[str, Any] | None
    # One thread for all updates: the allocator keeps each thread's activations in a heap of its own.
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "learner"), init=False)

    async def run(self) -> None:
        async with self._saved_if_stopped(), aclosing(self.rollouts.batches(self.step, self.state)) as batches:
            await self._begin()
            async for batch in batches:
                await self._learn(batch)
                await record_token_views(self.folder, self.rollouts, batch)
                if self._evaluation_is_due:  # before the checkpoint, which keeps only the logs that it has seen
                    self.report.evaluations(await evaluate(self.rollouts, self.step))
                if self._at_multiple_of(self.recipe.checkpoint.every):
                    await self._checkpoint()
                await to_thread(self.learner.ranks.check_signals)
            await self._finish()

    async def _learn(self, batch: Batch) -> None:
        """An update that has begun is finished and recorded, whatever becomes of its push."""
        versions, pushes = self.rollouts.versions, list[Push]()
        self.report.lap("rollout")
        if self.turns:
            await self.policy.sleep()
        update = asyncio.wrap_future(self._thread.submit(self._update, batch))
        try:
            try:
                await asyncio.shield(update)
            except MismatchError as error:
                await self.read_back.explain(error, versions.name(self.step))
                raise
            self.report.lap("train")
            pushes = await self.policy.publish(self.learner.weights(), version=versions.name(batch.step))
            self.report.lap("push")
        finally:
            await asyncio.wait([update])
            if not update.exception():
                self.step, self.state = batch.step, batch.state
                self.report.step(batch, update.result(), pushes)
                self.report.setbacks(self.learner.take_setbacks())

    def _update(self, batch: Batch) -> Update:
        try:
            return self.learner.step(batch.step, batch.samples, self.recipe.optim.lr_at(batch.step, self.recipe.steps))
        finally:
            if self.turns:
                with suppress(RuntimeError):  # a rank has failed, and the step's own error says how
                    self.learner.release_memory()

    async def _begin(self) -> None:
        """Also makes up for an evaluation that was cut short when the run was stopped."""
        if self._evaluation_is_due and all(row["step"] != self.step for row in self.folder.read("eval.jsonl")):
            self.report.evaluations(await evaluate(self.rollouts, self.step))
        if not self.step:
            self.report.comparisons(await compare(self.rollouts))

    async def _finish(self) -> None:
        # First, so that a failed evaluation does not lose the model.
        await to_thread(export, self.learner, self.recipe, self.files, self.folder.path)
        evaluations = await evaluate(self.rollouts, self.step)
        if self.recipe.optim.schedule == "constant":  # such a run can be given more steps
            await self._checkpoint()
        self.report.evaluations(evaluations)
        self.folder.mark_finished(self.step)
        say(f"the trained model is in {self.folder.path / 'model'}")

    @property
    def _evaluation_is_due(self) -> bool:
        """The last step's is left to `_finish`."""
        return not self.step or (self._at_multiple_of(self.recipe.eval.every) and self.step < self.recipe.steps)

    def _at_multiple_of(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    @asynccontextmanager
    async def _saved_if_stopped(self) -> AsyncIterator[None]:
        try:
            yield
        except (asyncio.CancelledError, TokenwireError) as error:
            if not isinstance(error, NoSignalError) and await self._checkpoint():
                say(f"step {self.step} is saved. To go on, add --out {self.folder.path} --resume")
            raise

    async def _checkpoint(self) -> bool:
        """Whether this step has one now. A failure is no reason to give up the weights in memory."""
        checkpoints, settings = Checkpoints(self.folder), self.recipe.checkpoint
        if self.state is None or not settings.keep or checkpoints.path(self.step).exists():
            return checkpoints.path(self.step).exists()
        options = {"ranks": self.learner.ranks.size, "keep": settings.keep}
        writing = asyncio.create_task(to_thread(checkpoints.write, self.step, self.state, self.learner.save, **options))
        try:
            await asyncio.shield(writing)
        except (OSError, RuntimeError) as error:
            say(f"warning: step {self.step} has no checkpoint: {error}")
        finally:
            await asyncio.wait([writing])
            self.report.restart_clock()
        return not writing.exception()
