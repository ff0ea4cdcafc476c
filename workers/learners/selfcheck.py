"""Decides by numbers, not by names, whether a model may share its prompt.

Every rank runs the same number of forwards here, as sharding needs.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from foveate.errors import UserError
from foveate.records import Episode, Ids, Lesson, Prompt
from foveate.workers.learners.assembly import Assembly
from foveate.workers.learners.packing import Packer
from foveate.workers.learners.planning import Pass
from foveate.workers.learners.tower import Encoded
from foveate.workers.models.made_up import MadeUp

_COMPLETION = 6  # tokens
_SHORTEST_PROMPT = 24


class SelfCheck:
    def __init__(self, assembly: Assembly, packer: Packer) -> None:
        self._assembly, self._packer = assembly, packer
        self._made_up = MadeUp(assembly.pretrained)
        self._tolerance = 1e-4 if assembly.dtype == torch.float32 else 5e-2
        self.plain_rows_because: str | None = None
        self.has_seen_images = False
        self.idle_pass = [
            _lesson(self._made_up.prompt(2), self._made_up.tokens(2))
        ]  # it adds nothing to a loss

    @torch.no_grad()
    def on_text(self, longest: int) -> None:
        """With a prompt that crosses any attention window that `longest` tokens could cross."""
        backend, pretrained = self._assembly.backend, self._assembly.pretrained
        ids = torch.tensor(self._made_up.tokens(8), device=self._assembly.device)
        if self._differ(*backend.run("both_logits", ids)):
            raise UserError(
                f"model.name: {pretrained.settings.name} changes its logits after the output layer "
                "in a way that Foveate does not know. Describe it in a Family's logits(), and set "
                "model.family."
            )
        text = pretrained.config.get_text_config()
        windows = (getattr(text, key, None) for key in ("sliding_window", "attention_chunk_size"))
        length = max([_SHORTEST_PROMPT, *(w * 5 // 4 for w in windows if w and w < longest)])
        try:
            self._decide(self._made_up.prompt(length), None)
        except (torch.OutOfMemoryError, dist.DistError):
            raise
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            # The probe is the same on every rank, so all of them are here.
            self.plain_rows_because = f"its forward refuses a shared prompt ({error!r})"
        backend.release()

    @torch.no_grad()
    def on_images(self, lessons: Sequence[Lesson], encoded: Encoded) -> None:
        """On the first real images, whose features are at hand: a probe would cost an encode."""
        self.has_seen_images = True
        if self.plain_rows_because is None:
            prompts = [lesson.prompt for lesson in lessons if lesson.prompt.media]
            prompts += [e.after(x.prompt) for x in lessons for e in x.episodes if e.media]
            self._decide(
                min(prompts, key=lambda p: len(p.ids), default=self._made_up.prompt(4)), encoded
            )

    def _decide(self, prompt: Prompt, encoded: Encoded | None) -> None:
        def hidden(lessons: Pass, shared: bool) -> Tensor:
            """Of the first prompt, then of the tokens that predict."""
            pack = self._packer.pack(lessons, shared)
            read = torch.cat([torch.arange(len(prompt.ids), device=pack.read.device), pack.read])
            images = encoded.lookup(pack.media_keys, self._assembly.dtype) if encoded else []
            return self._assembly.backend.run("hidden", pack.inputs, images, read)

        first, other, second = (self._made_up.tokens(_COMPLETION) for _ in range(3))
        neighbour = _lesson(self._made_up.prompt(5), second)
        plain = hidden([_lesson(prompt, first, second), neighbour], shared=False)
        shared = hidden([_lesson(prompt, first, second), neighbour], shared=True)
        changed = hidden([_lesson(prompt, other, second), neighbour], shared=True)
        rest, sizes = len(prompt.ids) + _COMPLETION, [len(prompt.ids), *[_COMPLETION] * 3]
        flaw = None
        if self._differ(changed[rest:], shared[rest:], strictness=5):
            flaw = "one completion leaks into the next"
        elif any(map(self._differ, shared.split(sizes), plain.split(sizes))):
            flaw = "a shared prompt gives other results than plain rows"
        flaws: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(flaws, flaw)
        self.plain_rows_because = next(filter(None, flaws), None)

    def _differ(self, actual: Tensor, expected: Tensor, strictness: float = 1) -> bool:
        error = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
        return not error.mean() <= self._tolerance / strictness


def _lesson(prompt: Prompt, *completions: Ids) -> Lesson:
    episodes = tuple(
        Episode(ids, np.zeros(len(ids), "f"), np.zeros(len(ids), bool), 0 * ids, "", "length")
        for ids in completions
    )
    return Lesson(prompt, episodes, (None,) * len(episodes))
