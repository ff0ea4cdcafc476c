"""`foveate check`: tries every row and reward on this machine, without weights or a GPU."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from foveate.config import Config
from foveate.errors import BadRow, FoveateError, PromptTooLong, UserError
from foveate.orchestrator import aio
from foveate.orchestrator.commands.check.clips import ClipCheck
from foveate.orchestrator.commands.check.environment_trial import try_environment
from foveate.orchestrator.commands.check.replies import show_replies
from foveate.orchestrator.commands.check.reward_trial import SampleRows
from foveate.orchestrator.commands.check.rewards import RewardsCheck, Source, label_errors
from foveate.orchestrator.console import EVERY_TIME, Console
from foveate.orchestrator.sizing import advice, ignored
from foveate.orchestrator.sizing.hardware import Machines
from foveate.orchestrator.sizing.tuning import tuned
from foveate.orchestrator.storage import length
from foveate.orchestrator.training import unused
from foveate.records import Example, Media, ProcessedClip, Prompt, loaded, video_tokens
from foveate.workers.cache import ByteCache
from foveate.workers.data import stream
from foveate.workers.data.splits import Purpose
from foveate.workers.data.video_decoders import Decoders
from foveate.workers.learners.teacher_fit import verify_teacher
from foveate.workers.preflight.compatibility import verify_machine, verify_training
from foveate.workers.preflight.memory import Estimator
from foveate.workers.preflight.profiling import profile_of
from foveate.workers.preflight.row_sizes import RowSizes
from foveate.workers.prompts.preparer import Preparer
from foveate.workers.rewards.scorer import may_read_frames

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 3
_SIZES_REMEMBERED_BYTES = 32 * 2**20


@dataclass
class _RowStats:
    """Counts and token histograms of the rows checked so far."""

    good: int = 0
    bad: int = 0
    prompt_tokens: Counter[int] = field(default_factory=Counter)
    image_tokens: Counter[int] = field(default_factory=Counter)
    trained_tokens: Counter[int] = field(default_factory=Counter)  # of the rows' own replies
    unscorable: int = 0
    video_tokens: Counter[int] = field(default_factory=Counter)  # of the rows that have clips
    frames: Counter[int] = field(default_factory=Counter)  # of each good clip
    bad_clips: int = 0
    too_long: Counter[int] = field(default_factory=Counter)  # over `data.max_prompt_tokens`


class Check:
    """Checks a config's model, rows, rewards, environment and plan, and prints what it finds."""

    def __init__(self, config: Config, machines: Machines, console: Console) -> None:
        self._config, self._machines, self._console = config, machines, console
        self._largest = RowSizes()
        console.doing("Loading the processor")
        self._preparer = Preparer(config, loaded, Decoders().decode)
        self._clips = ClipCheck(self._preparer)
        self._by_size: ByteCache[Media] = ByteCache(_SIZES_REMEMBERED_BYTES)
        self._problems: list[str] = []
        self._caveat: str | None = None  # why the run cannot be called ready, though nothing failed
        self._samples: dict[Source, SampleRows] = {}
        self._unsound: list[str] = []  # rewards
        self._with_replies: Example | None = None  # the first good row that `sft` trains on
        self._found: dict[str, Any] = {"data": {}, "plan": None}

    def run(self) -> dict[str, Any]:
        """Run all checks. Return what they found, or raise one `UserError` with the problems."""
        self._model()
        self._rows("train")
        if self._largest.video_tokens:
            verify_teacher(self._config, videos=True)
        if self._config.data.eval:
            self._rows("eval")
        if self._with_replies:
            show_replies(self._with_replies, self._preparer, self._console)
        if first_rows := [sample.rows[0] for sample in self._samples.values()]:
            prompt, *_ = [self._preparer.prepare(example) for example in first_rows]
            self._console.say(f"\nPrompt of {first_rows[0].origin}", "bold")
            self._console.say(self._preparer.readable(prompt))
            if self._config.has_rewards:
                self._rewards()
            self._environment(prompt)
        if first_rows or self._with_replies:
            self._plan()
        verdict = self._conclude()
        return self._found | {"warnings": self._console.warning_texts, "verdict": verdict}

    def _conclude(self) -> str:
        """Print or raise the verdict. Its last line counts the warnings."""
        count = self._console.warnings
        warnings = f", with {_counted(count, 'warning')}" if count else ""
        if self._problems:
            last = f"Not ready to train: {_counted(len(self._problems), 'problem')}{warnings}."
            raise UserError("\n".join(["The run would fail.", *self._problems, last]))
        sentences = [f"Ready to train{warnings}."]
        if self._caveat:
            rewards = "run" if self._unsound else "work"
            sentences = [f"The rows and the rewards {rewards}{warnings}.", self._caveat]
        if self._unsound:
            names = ", ".join(self._unsound)
            sentences.append(f"But under {names}, the right answer does not beat a wrong one.")
        style = "bold yellow" if count or self._caveat else "bold green"
        self._console.say("\n" + " ".join(sentences), style)
        return " ".join(sentences)

    def _model(self) -> None:
        pretrained = self._preparer.pretrained
        self._console.say("Model", "bold")
        self._console.say(f"{self._config.model.name}: {pretrained.config.model_type}")
        verify_training(self._config, pretrained)
        if teacher := self._config.algorithm.teacher:
            self._console.say(f"Teacher {teacher}: it has the model's tokens and processor")
        unused.warn(self._config)

    def _plan(self) -> None:
        config, machines, console = self._config, self._machines, self._console
        console.say(f"\nPlan for {machines.name}", "bold")
        profile = profile_of(
            self._preparer.pretrained, config.algorithm.teacher, config.max_sequence_tokens
        )
        estimator = Estimator(profile, self._largest)
        try:
            self.sizing = sizing = tuned(config, machines, estimator)
        except UserError as error:
            return self._does_not_fit(str(error))
        self._found["plan"] = sizing.plan.summary
        console.say("\n".join([sizing.plan.summary, *advice.choices(config, sizing)]))
        console.say("\n".join([*sizing.lines(), *ignored.notes(config.rollout)]))
        if sizing.plan.runtime.generating:
            ignored.warn(config.rollout, sizing.plan.runtime.engine)
        if shortfall := advice.shortfall(config, sizing):
            self._does_not_fit(shortfall)
        elif sizing.plan.runtime.device == "cuda" and not machines.gpu_bytes:
            self._caveat = "The GPUs' size is unknown: give --gpu-gb to see whether the run fits."
        try:
            verify_machine(config, sizing.plan.runtime, self._preparer.pretrained)
        except UserError as error:
            if config.cluster.device == "cpu":
                return self._problems.append(str(error))
            _log.warning(f"On this machine: {error}")

    def _does_not_fit(self, reason: str) -> None:
        """Record a problem, or only warn if the run may be meant for other machines."""
        if self._machines.is_target:
            hint = "To plan for other machines, give --gpus and --gpu-gb."
            return self._problems.append(f"{reason}\n{hint}" if self._machines.is_local else reason)
        _log.warning(reason)
        self._caveat = "It does not fit this machine: give --gpus and --gpu-gb to plan for others."

    def _rows(self, purpose: Purpose) -> None:
        """Check every row of `data.train` or `data.eval`. Keep some to try the rewards on."""
        data, console = self._config.data, self._console
        console.say(f"\ndata.{purpose}", "bold")
        supervised = self._config.reads_replies(purpose)
        sources = stream.describe(data, purpose, supervised)
        for source in sources:
            used = ", ".join(f"{use} from {column}" for use, column in source.used.items())
            console.say(f"{source.name}: columns {', '.join(source.columns)}; {used}")
        counts = [source.rows for source in sources]
        if purpose == "train":
            self._config = length.checked(self._config, counts, console.say)
        total = None if None in counts else sum(filter(None, counts))
        console.doing(f"Checking data.{purpose}")
        stats, printed_at = _RowStats(), time.monotonic()
        rows = stream.each_row(data, purpose, supervised=supervised)
        for done, row in enumerate(self._clips.reading_ahead(rows), 1):
            if reason := str(row) if isinstance(row, BadRow) else self._row(row, purpose, stats):
                stats.bad += 1
                _log.warning(reason, extra=EVERY_TIME)
            console.count(done, total)
            if not console.live and time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
                console.say(f"Checked {done:,}{f' of {total:,}' if total else ''} rows...")
                printed_at = time.monotonic()
        console.say(f"{stats.good:,} good rows, {stats.bad:,} bad")
        self._found["data"][purpose] = {
            "good": stats.good,
            "bad": stats.bad,
            "max_tokens": max(stats.prompt_tokens, default=0),
        }
        if stats.frames or stats.bad_clips:
            console.say(f"Videos: {stats.frames.total():,} good, {stats.bad_clips:,} bad")
        hint = ""
        if stats.too_long:
            hint = (
                f" To keep the {_counted(stats.too_long.total(), 'row')} with too long a prompt, "
                f"set data.max_prompt_tokens={max(stats.too_long)}."
            )
            console.say(hint.lstrip())
        if not stats.good:
            return self._problems.append(f"data.{purpose} has no usable row.{hint}")
        whole = "Row" if supervised else "Prompt"
        console.say(f"{whole} tokens: {_quantiles(stats.prompt_tokens)}")
        if supervised:
            console.say(f"Trained tokens: {_quantiles(stats.trained_tokens)}")
        console.say(f"Image tokens: {_quantiles(stats.image_tokens)}")
        if stats.video_tokens:
            console.say(f"Video tokens: {_quantiles(stats.video_tokens)}")
            console.say(f"Frames of a video: {_quantiles(stats.frames)}")
        fraction = stats.bad / (stats.good + stats.bad)
        if purpose == "train" and fraction > data.max_skipped_share:
            self._problems.append(
                f"{fraction:.0%} of data.train is bad, over data.max_skipped_share="
                f"{data.max_skipped_share:g}. Fix the rows above, or raise it.{hint}"
            )
        if stats.unscorable:
            self._problems.append(
                f"{stats.unscorable:,} rows of data.{purpose} have an answer that a reward rejects."
            )

    def _row(self, example: Example, purpose: Purpose, stats: _RowStats) -> str | None:
        """Add a row to `stats`, or return why it is bad."""
        clips, reasons = self._clips.of(example)
        stats.frames.update(len(each.clip.times) for each in clips)
        if reasons:
            stats.bad_clips += len(reasons)
            return f"{example.origin}: {reasons[0]}"
        try:
            if example.trained:
                prompt = self._whole_row(example, clips, stats)
            else:
                prompt = self._prompt(example, clips)
                self._offer_to_rewards(prompt, purpose, stats)
        except BadRow as error:
            if isinstance(error, PromptTooLong):
                stats.too_long[error.tokens] += 1
            return f"{example.origin}: {error}"
        stats.good += 1
        self._largest = self._largest.including([prompt])
        stats.prompt_tokens[len(prompt.ids)] += 1
        slots = int((prompt.ids == self._preparer.pretrained.image_token_id).sum())
        of_frames = video_tokens(item for item in prompt.media if item.modality == "image")
        stats.image_tokens[slots - of_frames] += 1
        if clips:
            stats.video_tokens[video_tokens(prompt.media)] += 1
        return None

    def _offer_to_rewards(self, prompt: Prompt, purpose: Purpose, stats: _RowStats) -> None:
        """Have the built-in rewards read the row's answer, and keep some rows for the others."""
        example, errors = prompt.example, list(label_errors(self._config, prompt))
        for message in errors:
            _log.warning(f"{example.origin}: {message}", extra=EVERY_TIME)
        stats.unscorable += bool(errors)
        sample = self._samples.setdefault((purpose, example.source), SampleRows())
        if not (errors and sample.rows):  # a reward need not reject it a second time
            sample.offer(example)

    def _whole_row(
        self, example: Example, clips: Sequence[ProcessedClip], stats: _RowStats
    ) -> Prompt:
        """Tokenize a row with its own replies, and return its last sequence."""
        media, records = self._media(example, clips), [each.clip for each in clips]
        row = self._preparer.demonstration(example, media, records)
        stats.trained_tokens[row.trained_tokens] += 1
        self._with_replies = self._with_replies or example
        return row.sequences[-1]

    def _prompt(self, example: Example, clips: Sequence[ProcessedClip]) -> Prompt:
        media = self._media(example, clips)
        return self._preparer.render(example, media, [each.clip for each in clips])

    def _media(self, example: Example, clips: Sequence[ProcessedClip]) -> list[Media]:
        """Return a row's items, decoding every image.

        The processor runs only once per image size, since the size determines the tokens.
        """
        preparer, media = self._preparer, []
        pictures = [replace(p, pixels=pixels) for p, pixels in map(preparer.decode, example.images)]
        for item in preparer.items_of(example, pictures):
            sizes = str([picture.input_size for picture in item])
            if (known := self._by_size.get(sizes)) is None:
                known = replace(preparer.process(item)[0], pictures=())
                self._by_size.put(sizes, known, 1000 + sum(map(len, known.expansions)))
            media.append(replace(known, pictures=item))
        return media + [item for each in clips for item in each.items]

    def _prompt_for_rewards(self, example: Example) -> Prompt:
        """Build a good row's prompt again, with its clips' frames if a reward may read them."""
        if example.videos and any(map(may_read_frames, self._config.rewards)):
            return self._preparer.prepare(example)
        clips, reasons = self._clips.of(example)
        if reasons:
            raise BadRow(f"{example.origin}: {reasons[0]}")
        return self._prompt(example, clips)

    def _rewards(self) -> None:
        self._console.say("\nRewards", "bold")
        rewards = RewardsCheck(self._config, self._samples, self._prompt_for_rewards, self._console)
        rewards.list_by_source()
        for name, settings in self._config.named_rewards.items():
            if settings.use.startswith("actor:"):
                _log.warning(f"{name}: not tried, since it runs on the cluster.")
            else:
                self._try(name, settings.gpus, partial(rewards.try_reward, name))
        rewards.warn_of_gaps()
        self._unsound = rewards.unsound

    def _environment(self, prompt: Prompt) -> None:
        if settings := self._config.environment:
            self._console.say("\nEnvironment", "bold")
            trial = partial(try_environment, self._config, prompt, self._preparer, self._console)
            self._try("environment", settings.gpus, trial)

    def _try(self, name: str, gpus: float, trial: Callable[[], Any]) -> None:
        if gpus and not torch.cuda.is_available():
            return _log.warning(f"{name}: not tried, since it asks for a GPU.")
        self._console.doing(f"Trying {name}")
        try:
            aio.run(trial())
        except FoveateError as error:
            self._problems.append(str(error))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _quantiles(histogram: Counter[int]) -> str:
    values = sorted(histogram)
    below = np.cumsum([histogram[value] for value in values])
    median, high = (
        values[np.searchsorted(below, fraction * below[-1])] for fraction in (0.5, 0.95)
    )
    return f"min {values[0]:,}, median {median:,}, 95% up to {high:,}, max {values[-1]:,}"
