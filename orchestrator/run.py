"""What surrounds the loop: timing, metrics, evaluation, checkpoints, and going back to them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from foveate.config import Config
from foveate.errors import InfrastructureError, Unrecoverable, UserError
from foveate.orchestrator import evaluation, metrics
from foveate.orchestrator.checkpoints import Checkpoint
from foveate.orchestrator.crew import Crew
from foveate.orchestrator.display import Display
from foveate.orchestrator.experience import Batch, NothingToLearn
from foveate.orchestrator.launch import Launcher
from foveate.orchestrator.metrics import Metrics
from foveate.orchestrator.nodes import plan_here
from foveate.orchestrator.parity import ParityWatch
from foveate.orchestrator.pools.engines import Engines
from foveate.orchestrator.pools.learners import Learners
from foveate.orchestrator.run_folder import RunFolder
from foveate.orchestrator.termination import Termination
from foveate.orchestrator.tracking.tracking import Tracking
from foveate.orchestrator.waiting import together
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
    learners: Learners
    engines: Engines
    _crew: Crew
    _tracking: Tracking

    def __init__(self, config: Config, folder: RunFolder, display: Display) -> None:
        self._config, self._folder, self._display = config, folder, display
        self._plan = plan_here(config)
        self._parity = ParityWatch(config.parity, self._plan.runtime.dtype, display.warn)
        self._termination = Termination()
        self.with_advantages = Advantages(algorithm_of(config))
        self._times: Metrics = {}
        self._step_began = self._faults_recorded = 0.0

    async def supervise(self, loop: Callable[["Run"], Awaitable[None]]) -> None:
        """Run `loop` to its end, on new learners whenever they fail."""
        async with self._started():
            again = False
            while True:
                try:
                    if again:
                        await self._roll_back()
                    async with self._saving_what_was_learnt():
                        await self._begin()
                        return await loop(self)
                except Unrecoverable:
                    raise
                except InfrastructureError as error:
                    self.learners.end()
                    last = self._folder.checkpoints.last
                    origin = f"step {last.step}" if last and last.step else "the initial weights"
                    self._crew.faults.met(error, f"The learners start again from {origin}.")
                    self._crew.faults.verify()
                    again = True

    def remaining_steps(self) -> Iterator[int]:
        for step in range(self._done.step + 1, self._config.train.steps + 1):
            self._crew.faults.verify()
            self._crew.faults.step = step
            self._display.count(step - 1, self._config.train.steps)
            self._step_began = time.perf_counter()
            yield step

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phase = name
        self._display.doing(name)
        self._tracking.doing(name)
        if name == "learn":
            self._between_updates = False
            self._termination.hold()
        began = time.perf_counter()
        yield
        self._times[f"time/{name}"] = time.perf_counter() - began

    async def take_batch(self, step: int) -> Batch:
        take = partial(self._crew.experience.take, step)
        return await self._crew.persist(take, self._done.rows_drawn)

    async def finish_step(
        self, step: int, batch: Batch, lessons: Sequence[Lesson], update: Update
    ) -> None:
        train, row = self._config.train, metrics.of_step(step, batch, update)
        if train.max_staleness:
            row["staleness/logprob_gap"] = row.pop("parity/logprob_gap")
            row |= await self._probe(step, batch, update)
        await self._tracking.trained(step, batch.sampled, lessons)
        self._tracking.skipped(step, batch.rows.skipped)
        row["time/step"] = time.perf_counter() - self._step_began
        row["throughput/tokens_per_s"] = row["completions/total_tokens"] / row["time/step"]
        row["queue/batches"] = self._crew.experience.batches_ready
        try:
            if (gap := row.get("parity/logprob_gap")) is not None:
                self._parity.check(step, gap, batch.groups, train.max_staleness)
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
    async def _started(self) -> AsyncIterator[None]:
        with self._termination, Launcher(self._config.cluster) as launcher:
            async with contextlib.AsyncExitStack() as opened:
                await self._take_up()
                opened.push_async_callback(lambda: self._tracking.close())
                self._earlier_faults = self._faults_recorded  # of earlier starts
                self._crew = crew = Crew(launcher, self._config, self._plan, self._display)
                self.engines, self.learners = crew.engines, crew.learners
                await crew.start(self._done.rows_drawn)
                opened.push_async_callback(crew.close)
                yield

    async def _take_up(self) -> None:
        """Where the folder's last checkpoint left off."""
        folder = self._folder
        self._done = folder.resumed or Checkpoint(
            0, 0, None, folder.identity
        )  # the last whole step
        self._between_updates = True  # the learners hold the weights of `_done`
        self._phase, self._times = "start", {}
        self._faults_recorded = sum(row.get("faults/recovered", 0) for row in folder.history)
        self._tracking = Tracking(self._config, folder, self._display.warn)
        await self._tracking.open()

    async def _roll_back(self) -> None:
        self._display.doing("Starting the learners again")
        self._termination.release()
        await self._crew.halt()
        await self._tracking.close()
        self._folder.open()
        await self._take_up()
        await together([self._crew.restart_learners(), self._crew.rewind(self._done.rows_drawn)])

    async def _begin(self) -> None:
        self._crew.faults.step = self._done.step + 1
        if resumed := self._folder.resumed:
            self._display.doing(f"Resuming after step {resumed.step}", announce=True)
            location = self._folder.checkpoints.location(resumed.step)
            await self.learners.restore(location, resumed.step)
        self._display.doing("Sending the first weights")
        await self.engines.receive_weights(self.learners)
        if self._config.data.eval and not resumed:
            self._record(0, await self._evaluate())

    @contextlib.asynccontextmanager
    async def _saving_what_was_learnt(self) -> AsyncIterator[None]:
        """When anything but a learner fails, or the run is told to stop, the weights are sound."""
        try:
            yield
        except (UserError, InfrastructureError, asyncio.CancelledError) as error:
            if self._should_save(error) and await self.learners.are_sound():
                await self._crew.halt()
                if isinstance(error, InfrastructureError) and self._plan.runtime.colocated:
                    await self._crew.fleet.close()  # a dead engine cannot hand its GPU over
                try:
                    await self._checkpoint()
                    self._display.say(f"Saved step {self._done.step}.")
                except InfrastructureError as failure:  # the first error says more
                    self._display.warn(str(failure))
            raise

    def _should_save(self, error: BaseException) -> bool:
        if not (self._between_updates and (self._done.step or isinstance(error, NothingToLearn))):
            return False
        if isinstance(error, InfrastructureError):  # a run that goes on must not skip an evaluation
            return isinstance(error, Unrecoverable) or self._phase == "rollout"
        return isinstance(error, UserError) or self._termination.asked

    async def _probe(self, step: int, batch: Batch, update: Update) -> Metrics:
        """Older weights sampled the batch, so its gap shows staleness. Parity needs new tokens."""
        with self.phase("probe"):
            try:
                lesson = await self._crew.experience.probe(step, batch.groups)
            except InfrastructureError:  # the next rollout meets it too, with this step safe
                return {}
            probe = await self.learners.probe([lesson])
        return {
            "parity/logprob_gap": probe.logprob_gap,
            "images/encoded": update.images_encoded + probe.images_encoded,
        }

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._config.train.steps or bool(every and step % every == 0)

    async def _evaluate(self) -> Metrics:
        crew, step, tracked = self._crew, self._done.step, set[str]()

        async def seen(groups: list[Group], skipped: list[str]) -> None:
            for reason in skipped:
                self._display.warn(f"Skipped {reason}")
            self._tracking.skipped(step, skipped)
            new = [g for g in groups if g.prompt.example.origin not in tracked]  # after a fault
            tracked.update(group.prompt.example.origin for group in new)
            await self._tracking.evaluated(step, new)

        evaluate = partial(evaluation.evaluate, crew.preparers, crew.experience, seen)
        with self.phase("eval"):
            return await crew.persist(evaluate, self._done.rows_drawn)

    async def _checkpoint(self) -> None:
        if self._folder.checkpoints.last != self._done:
            self._display.doing("Saving a checkpoint")
            self._tracking.doing("checkpoint")
            with self._termination.held():
                await self._tracking.flush()
                await self._folder.checkpoints.save(self._done, self.learners.save)

    def _record(self, step: int, row: Metrics) -> None:
        if step:  # with the faults of steps that were rolled back
            total = self._earlier_faults + self._crew.recovered
            row["faults/recovered"], self._faults_recorded = total - self._faults_recorded, total
        row, self._times = {"step": step} | row | self._times, {}
        row["images/encoded"] = row.get("images/encoded", 0) + self._crew.features.take_count()
        try:
            self._folder.record(row)
        except Unrecoverable:
            self._between_updates = False  # a checkpoint of this step would leave a gap in the file
            raise
        shown = [form.format(row[name]) for name, form in _SHOWN.items() if name in row]
        self._display.say("  ".join([f"step {step}/{self._config.train.steps}", *shown]))
        self._tracking.finished(row)
