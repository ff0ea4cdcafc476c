"""Lists, saves, verifies and prunes a run's checkpoints, in a folder or at an fsspec URL.

A checkpoint is valid only while its checkpoint.json exists. That file is written last and removed
first, which is atomic on object stores too, where a folder cannot be renamed.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import pickle
import posixpath
import re
import shlex
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import fsspec

from foveate.config import Config
from foveate.errors import DamagedCheckpoint, Unrecoverable, UserError
from foveate.orchestrator.storage import marker
from foveate.orchestrator.storage.marker import Checkpoint
from foveate.workers import unfinished
from foveate.workers.threads import in_thread

_log = logging.getLogger(__name__)

_MARKER = "checkpoint.json"
_UNFINISHED = unfinished.MARK  # marks a folder that is being written or removed
_METADATA = ".metadata"  # the learners' index of their tensors
_SHARDS = ".distcp"  # the suffix of a rank's file of tensors
_REWARDS = "reward_states.pickle"
_DIFFICULTIES = "difficulties.npz"
_WHOLE_SHARDS_BYTES = 16 * 2**20
_SAMPLES, _SAMPLE_BYTES = 8, 2**16  # a larger file of tensors is hashed from evenly spaced samples


class Checkpoints:
    """The checkpoints of a run.

    `saved` holds the valid ones, in order of step. `unreadable` says, by step, what is wrong with
    each whose checkpoint.json is damaged or gone.
    """

    def __init__(self, config: Config) -> None:
        self.root = (config.train.checkpoint_folder or str(config.output / "checkpoints")).rstrip(
            "/"
        )
        self._keep, self._timeout_s = config.train.keep_checkpoints, config.cluster.timeout_s
        self.saved: list[Checkpoint] = []
        self.unreadable: dict[int, str] = {}
        try:
            self._files, self._path = fsspec.url_to_fs(self.root)
            self._scan()
        except (ImportError, ValueError, OSError) as error:
            raise UserError(
                f"train.checkpoint_folder: {self.root} cannot be read: {error}"
            ) from None

    @property
    def last(self) -> Checkpoint | None:
        return self.saved[-1] if self.saved else None

    @property
    def best(self) -> Checkpoint | None:
        """The checkpoint with the best `eval_score` since the evaluation last changed."""
        return next(reversed(self._best_of_each_evaluation().values()), None)

    def beaten_by(self, checkpoint: Checkpoint, pending: Checkpoint | None = None) -> bool:
        """Return whether `checkpoint` has a better evaluation than every comparable one.

        `pending` is one that is still being written, and counts too.
        """
        best = self._best_of_each_evaluation(pending).get(checkpoint.comparable_from)
        record = best.eval_score if best else None
        score = checkpoint.eval_score
        return score is not None and (record is None or score > record)

    def location(self, step: int) -> str:
        return f"{self.root}/step-{step:06}"

    async def save(
        self,
        checkpoint: Checkpoint,
        write: Callable[[str], Awaitable[None]],
        reward_states: Mapping[str, list[bytes]] | None = None,
        token: str = "",
        difficulties: bytes | None = None,
    ) -> None:
        """Save a checkpoint through `write`, and prune older ones once it is complete.

        `token` goes into the folder's mark, for the writers to check. If a learner dies, the
        unfinished folder stays until the next save, since the other ranks may still write to it.
        """
        try:
            await self._in_thread(self._begin, checkpoint.step, token)
            await write(self.location(checkpoint.step))
            checkpoint = await self._in_thread(
                self._complete, checkpoint, reward_states, difficulties
            )
        except (OSError, Unrecoverable) as error:
            with contextlib.suppress(OSError):
                await self._in_thread(self._remove_unfinished)  # in case the disk is full
            raise Unrecoverable(
                f"The checkpoint of step {checkpoint.step} was not saved: {error}\n"
                "Earlier ones are intact, and the same command resumes from the last."
            ) from None
        self.saved.append(checkpoint)
        best = self._best_of_each_evaluation().values()
        for old in [each for each in self.saved[: -self._keep] if each not in best]:
            try:
                await self._in_thread(self.remove, old)
            except OSError as error:
                _log.warning(f"{self.location(old.step)} could not be removed: {error}")

    def add_evaluation(self, evaluated: Checkpoint) -> None:
        """Give the last checkpoint, which was saved without them, the scores of `evaluated`."""
        scored = self.saved[-1] = replace(
            self.saved[-1], eval_reward=evaluated.eval_reward, eval_loss=evaluated.eval_loss
        )
        try:
            self._write(f"{self._folder(scored.step)}/{_MARKER}", marker.encode(scored))
        except OSError as error:
            raise Unrecoverable(
                f"{self.location(scored.step)} cannot be written: {error}"
            ) from None

    def remove(self, checkpoint: Checkpoint) -> None:
        folder = self._folder(checkpoint.step)
        with contextlib.suppress(FileNotFoundError):  # the user has moved it away
            self._files.mv(f"{folder}/{_MARKER}", f"{folder}/{_UNFINISHED}")
        self.saved = [each for each in self.saved if each != checkpoint]  # the loop may be reading
        self._remove_unfinished()

    def reward_states(self, checkpoint: Checkpoint) -> dict[str, list[bytes]]:
        """Return the saved state of each reward's replicas, by the reward's name."""
        if _REWARDS not in checkpoint.checksums:
            return {}
        return pickle.loads(self._files.cat_file(f"{self._folder(checkpoint.step)}/{_REWARDS}"))

    def difficulties(self, checkpoint: Checkpoint) -> bytes | None:
        """Return the saved state of `train.sample_by_difficulty`, if the run had that."""
        if _DIFFICULTIES not in checkpoint.checksums:
            return None
        return self._files.cat_file(f"{self._folder(checkpoint.step)}/{_DIFFICULTIES}")

    def verify(self, step: int) -> None:
        """Raise a `DamagedCheckpoint` if a file is missing, has another size or fails its checksum.

        Of a large file of tensors it reads only samples: whoever loads a tensor checks it then.
        """
        if damage := self._damage(step):
            raise DamagedCheckpoint(f"{self.location(step)} is damaged: {damage}.")

    def intact_before(self, step: int) -> Checkpoint | None:
        """Return the latest checkpoint before `step` that passes `verify`."""
        earlier = (each for each in reversed(self.saved) if each.step < step)
        return next((each for each in earlier if not self._damage(each.step)), None)

    @contextlib.contextmanager
    def resuming(self, step: int) -> Iterator[None]:
        """Add to a failure to load `step` how to resume from the checkpoint before it."""
        try:
            yield
        except DamagedCheckpoint as error:
            raise DamagedCheckpoint(f"{error}\n{self._how_to_go_back(step)}") from None
        except Unrecoverable as error:
            raise Unrecoverable(
                f"{error}\nIf it is damaged: {self._how_to_go_back(step)}"
            ) from None

    async def _in_thread(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Use the storage without stopping the event loop. A deadline raises an `OSError`."""
        outcome = asyncio.wrap_future(in_thread(work, *arguments))
        try:
            if not (await asyncio.wait([outcome], timeout=self._timeout_s))[0]:
                raise TimeoutError(
                    f"{self.root} took over {self._timeout_s:g} s (cluster.timeout_s)"
                )
            return outcome.result()
        finally:
            outcome.cancel()

    def _begin(self, step: int, token: str) -> None:
        """Make the step's folder, and mark it as unfinished."""
        folder = self._folder(step)
        self._remove_unfinished()
        if self._files.exists(folder) and self._files.ls(folder):
            raise UserError(
                f"{self.location(step)} is there already, and not from this run. "
                "Give each run a train.checkpoint_folder of its own."
            )
        self._files.makedirs(folder, exist_ok=True)
        self._files.pipe_file(f"{folder}/{_UNFINISHED}", token.encode())

    def _complete(
        self,
        checkpoint: Checkpoint,
        reward_states: Mapping[str, list[bytes]] | None,
        difficulties: bytes | None,
    ) -> Checkpoint:
        """Add the driver's files to the learners', and return the checkpoint with their sums."""
        folder = self._folder(checkpoint.step)
        if reward_states:
            self._write(f"{folder}/{_REWARDS}", pickle.dumps(dict(reward_states)))
        if difficulties:
            self._write(f"{folder}/{_DIFFICULTIES}", difficulties)
        checkpoint = self._with_its_files(checkpoint)
        self._write(f"{folder}/{_MARKER}", marker.encode(checkpoint))
        self._files.rm(f"{folder}/{_UNFINISHED}")
        return checkpoint

    def _how_to_go_back(self, step: int) -> str:
        if (earlier := self.intact_before(step)) is None:
            return (
                "There is no intact checkpoint before it. Restore it from a copy, or start again "
                "in other folders."
            )
        steps = {step, *self.unreadable, *(each.step for each in self.saved)}
        later = [self.location(each) for each in sorted(steps) if each > earlier.step]
        offer = f"To resume from step {earlier.step}"
        if "://" in self.root:
            return f"{offer}, rename or delete {' and '.join(later)}, and run the same command."
        moves = (shlex.join(["mv", each, f"{each}.damaged"]) for each in later)
        return "\n  ".join([f"{offer}, run this, and then the same command again:", *moves])

    def _damage(self, step: int) -> str | None:
        if step in self.unreadable:
            return self.unreadable[step]
        (checkpoint,) = (each for each in self.saved if each.step == step)
        try:
            found = self._sizes(step)
            for name in [_METADATA, *checkpoint.sizes]:
                if name not in found:
                    return f"{name} is missing"
                if found[name] != (size := checkpoint.sizes.get(name, found[name])):
                    return f"{name} has {found[name]:,} bytes instead of {size:,}"
            for name, saved in checkpoint.checksums.items():
                if self._checksum(step, name, found[name]) != saved:
                    return f"{name} fails its checksum"
        except OSError as error:
            raise Unrecoverable(f"{self.location(step)} cannot be read: {error}") from None
        return None

    def _with_its_files(self, checkpoint: Checkpoint) -> Checkpoint:
        step, sizes = checkpoint.step, self._sizes(checkpoint.step)
        if _METADATA not in sizes:
            raise UserError(
                f"The learners' checkpoint did not appear in {self.root}. Put output, or "
                "train.checkpoint_folder, on storage that every node shares."
            )
        named = _METADATA, _REWARDS, _DIFFICULTIES
        ours = {n: s for n, s in sizes.items() if n in named or n.endswith(_SHARDS)}
        checksums = {name: self._checksum(step, name, size) for name, size in ours.items()}
        return replace(checkpoint, sizes=ours, checksums=checksums)

    def _best_of_each_evaluation(self, pending: Checkpoint | None = None) -> dict[int, Checkpoint]:
        """Return the best checkpoint by `comparable_from`, in order. The latest wins a tie."""
        scored = [each for each in (*self.saved, pending) if each and each.eval_score is not None]
        ranked = sorted(scored, key=lambda c: (c.comparable_from, c.eval_score, c.step))
        return {each.comparable_from: each for each in ranked}

    def _write(self, path: str, content: bytes) -> None:
        with self._files.open(f"{path}.partial", "wb") as file:
            file.write(content)
            if "file" in self._files.protocol:
                file.flush()
                os.fsync(file.fileno())
        self._files.mv(f"{path}.partial", path)

    def _checksum(self, step: int, name: str, size: int) -> str:
        """Hash a file. Samples suffice to tell a file of tensors from another checkpoint's."""
        path = f"{self._folder(step)}/{name}"
        if size <= _WHOLE_SHARDS_BYTES or not name.endswith(_SHARDS):
            # In pieces: glibc would keep a whole file's memory for each thread that has read one.
            with self._files.open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        starts = [(size - _SAMPLE_BYTES) * n // (_SAMPLES - 1) for n in range(_SAMPLES)]
        samples = (self._files.cat_file(path, start=at, end=at + _SAMPLE_BYTES) for at in starts)
        return marker.checksum(b"".join(samples))

    def _sizes(self, step: int) -> dict[str, int]:
        self._files.invalidate_cache()
        found = self._files.ls(self._folder(step), detail=True)
        return {posixpath.basename(each["name"]): each["size"] for each in found}

    def _folder(self, step: int) -> str:
        return f"{self._path}/step-{step:06}"

    def _steps(self) -> list[int]:
        self._files.invalidate_cache()
        found = self._files.ls(self._path, detail=False) if self._files.exists(self._path) else []
        named = (re.search(r"/step-(\d{6}|[1-9]\d{6,})/?$", path) for path in found)
        return sorted(int(each[1]) for each in named if each)

    def _scan(self) -> None:
        for step in self._steps():
            try:
                names = self._sizes(step)
                text = _MARKER in names and self._files.cat_file(f"{self._folder(step)}/{_MARKER}")
            except FileNotFoundError:  # a run has just pruned it
                continue
            if text is False:
                if _METADATA in names and _UNFINISHED not in names:
                    self.unreadable[step] = f"{_MARKER} is missing"
            elif checkpoint := marker.decode(text, step, self.location(step)):
                self.saved.append(checkpoint)
            else:
                self.unreadable[step] = f"{_MARKER} is not as it was written"

    def _remove_unfinished(self) -> None:
        """Remove the folders that are marked as unfinished. An unmarked one may not be ours."""
        for folder in map(self._folder, self._steps()):
            marked, complete = (self._files.exists(f"{folder}/{n}") for n in (_UNFINISHED, _MARKER))
            if marked and not complete:
                for path in self._files.ls(folder, detail=False):
                    if not path.endswith(_UNFINISHED):  # the mark goes last, in case we are killed
                        self._files.rm(path, recursive=True)
                self._files.rm(folder, recursive=True)
