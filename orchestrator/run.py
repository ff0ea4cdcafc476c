"""What surrounds the loop: timing, metrics, evaluation, checkpoints, the final model."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace

from foveate.config import Config
from foveate.errors import UserError
from foveate.orchestrator import evaluation, metrics
from foveate.orchestrator.checkpoints import Checkpoint
from foveate.orchestrator.crew import Crew
from foveate.orchestrator.display import Display
from foveate.orchestrator.experience import Batch, NothingToLearn
from foveate.orchestrator.launch import Launcher
from foveate.orchestrator.metrics import Metrics
from foveate.orchestrator.nodes import plan_here
from foveate.orchestrator.parity import ParityWatch
from foveate.orchestrator.run_folder import RunFolder
from foveate.orchestrator.termination import Termination
from foveate.orchestrator.tracking.tracking import Tracking
from foveate.records import Group, Lesson, Update
from foveate.workers.algorithms.advantages import Advantages
from foveate.workers.algorithms.recipes import algorithm_of

_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "grad_norm": "grad norm {:.2f}",
    "parity/logprob_gap": "parity {:.1e}",
    "time/step": "{:.1f} s",
    "eval/reward": "eval reward {:.3f}",
}


class Run:
    def __init__(self, config: Config, folder: RunFolder, display: Display) -> None:
        self._config, self._folder, self._display = config, folder, display
        self._plan = plan_here(config)
        self._parity = ParityWatch(config.parity, self._plan.runtime.dtype, display.warn)
        self._tracking = Tracking(config, folder, display.warn)
        self._termination = Termination()
        self.with_advantages = Advantages(algorithm_of(config))
        nothing_yet = Checkpoint(0, 0, None, folder.identity)
        self._done = folder.resumed or nothing_yet  # the last whole step
        self._times: Metrics = {}
        self._step_began, self._faults = 0.0, 0
        self._between_updates = True  # the learners hold the weights of `_done`

    @contextlib.asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        with self._termination, Launcher(self._config.cluster) as launcher:
            async with contextlib.AsyncExitStack() as opened:
                await self._tracking.open()
                opened.push_async_callback(self._tracking.close)
                self._crew = crew = await Crew.start(
                    launcher, self._config, self._plan, self._display, self._done.rows_drawn
                )
                opened.push_async_callback(crew.close)
                self.experience, self.engines = crew.experience, crew.engines
                self.learners = crew.learners
                await self._restore()
                async with self._saving_what_was_learnt():
                    await self._begin()
                    yield

    def remaining_steps(self) -> Iterator[int]:
        for step in range(self._done.step + 1, self._config.train.steps + 1):
            self._display.count(step - 1, self._config.train.steps)
            self._step_began = time.perf_counter()
            yield step

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._display.doing(name)
        self._tracking.doing(name)
        if name == "learn":
            self._between_updates = False
            self._termination.hold()
        began = time.perf_counter()
        yield
        self._times[f"time/{name}"] = time.perf_counter() - began

    async def finish_step(
        self, step: int, batch: Batch, lessons: Sequence[Lesson], update: Update
    ) -> None:
        train, row = self._config.train, metrics.of_step(step, batch, update)
        if train.max_staleness:
            row |= await self._probe(step, batch, update)
        await self._tracking.trained(step, batch.sampled, lessons)
        self._tracking.skipped(step, batch.rows.skipped)
        row["time/step"] = time.perf_counter() - self._step_began
        row["throughput/tokens_per_s"] = row["completions/total_tokens"] / row["time/step"]
        row["faults/recovered"] = self._crew.rewards.replaced - self._faults
        self._faults = self._crew.rewards.replaced
        row["queue/batches"] = self.experience.batches_ready
        try:
            self._parity.check(step, row["parity/logprob_gap"], batch.groups, train.max_staleness)
            self._done = Checkpoint(step, batch.rows_drawn, None, self._folder.identity)
            self._between_updates = True
            self._termination.release()
            if reason := await self.learners.plain_rows_because():
                self._display.warn(f"The learner runs this model as plain rows: {reason}.")
            if "reward/mean" not in row:
                self._display.warn("Every reward of a step was None, so it taught nothing.")
            if self._config.data.eval and self._is_due(step, train.eval_every):
                scores = await self._evaluate()
                row |= scores | {"images/prepared": batch.rows.images + scores["images/prepared"]}
                self._done = replace(self._done, eval_reward=scores.get("eval/reward"))
        finally:
            self._record(step, row)
        is_best = self._folder.checkpoints.beaten_by(self._done)
        if is_best or self._is_due(step, train.checkpoint_every):
            await self._checkpoint()

    async def save_model(self) -> None:
        self._display.doing("Saving the model")
        if self._config.model.lora:
            await self.learners.export(self._folder.adapter, self._done.step, as_adapter=True)
        await self.learners.export(self._folder.model, self._done.step)

    @contextlib.asynccontextmanager
    async def _saving_what_was_learnt(self) -> AsyncIterator[None]:
        """When the data or a reward fails, or the run is told to stop, the weights are sound."""
        try:
            yield
        except (UserError, asyncio.CancelledError) as error:
            wanted = isinstance(error, UserError) or self._termination.asked
            worth_it = self._done.step or isinstance(error, NothingToLearn)
            if wanted and worth_it and self._between_updates:
                await self.experience.close()
                await self._checkpoint()
                self._display.say(f"Saved step {self._done.step}.")
            raise

    async def _restore(self) -> None:
        if resumed := self._folder.resumed:
            self._display.doing(f"Resuming after step {resumed.step}", announce=True)
            await self.learners.restore(self._folder.checkpoints.location(resumed.step))

    async def _begin(self) -> None:
        self._display.doing("Sending the first weights")
        await self.engines.receive_weights(self.learners, version=self._done.step)
        if self._config.data.eval and not self._folder.resumed:
            self._record(0, await self._evaluate())

    async def _probe(self, step: int, batch: Batch, update: Update) -> Metrics:
        """Older weights sampled the batch, so its gap shows staleness. Parity needs new tokens."""
        with self.phase("probe"):
            probe = await self.learners.probe([await self.experience.probe(step, batch.groups)])
        return {
            "parity/logprob_gap": probe.logprob_gap,
            "staleness/logprob_gap": update.logprob_gap,
            "images/encoded": update.images_encoded + probe.images_encoded,
        }

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._config.train.steps or bool(every and step % every == 0)

    async def _evaluate(self) -> Metrics:
        async def seen(groups: list[Group], skipped: list[str]) -> None:
            for reason in skipped:
                self._display.warn(f"Skipped {reason}")
            self._tracking.skipped(self._done.step, skipped)
            await self._tracking.evaluated(self._done.step, groups)

        with self.phase("eval"):
            return await evaluation.evaluate(self._crew.preparers, self.experience, seen)

    async def _checkpoint(self) -> None:
        if self._folder.checkpoints.last != self._done:
            self._display.doing("Saving a checkpoint")
            self._tracking.doing("checkpoint")
            with self._termination.held():
                await self._tracking.flush()
                await self._folder.checkpoints.save(self._done, self.learners.save)

    def _record(self, step: int, row: Metrics) -> None:
        row, self._times = {"step": step} | row | self._times, {}
        row["images/encoded"] = row.get("images/encoded", 0) + self._crew.features.take_count()
        self._folder.record(row)
        shown = [form.format(row[name]) for name, form in _SHOWN.items() if name in row]
        self._display.say("  ".join([f"step {step}/{self._config.train.steps}", *shown]))
        self._tracking.finished(row)
