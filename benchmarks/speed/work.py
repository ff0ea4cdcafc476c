"""The rows of the benchmark, and the data and reward that every contender gets."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import foveate

GROUP_SIZE = 8
LEARNING_RATE = 1e-6
LONGEST_SEQUENCE = 2048
_IMAGE_SIDE = 512
_TEXT_PROMPT_TOKENS = 256
_WORDS = ("green", "stone", "river", "house", "cloud", "water", "horse", "table")  # equally long


@dataclass(frozen=True)
class Work:
    prompts: int = 4
    images: int = 1  # in each prompt
    new_tokens: int = 16
    freeze: tuple[str, ...] = ()
    processor: dict[str, Any] = field(default_factory=lambda: {"do_image_splitting": False})


# B is the second epoch of A's run.
WORK = {
    "A": Work(freeze=("vision", "projector")),
    "C": Work(),
    "D": Work(
        prompts=1,
        images=2,
        new_tokens=64,
        freeze=("vision",),
        processor={"do_image_splitting": True, "size": {"longest_edge": 1024}},
    ),
    "E": Work(images=0, new_tokens=128, processor={}),
}


@dataclass(frozen=True)
class Cell:
    """One contender's run of one kind of work."""

    work: Work
    contender: str
    model: str
    device: str
    dtype: str
    fresh_steps: int  # with the warm-up
    epochs: int
    micro_batch: int  # completions in one of TRL's passes
    overrides: tuple[str, ...]  # of Foveate's config
    folder: Path

    @property
    def steps(self) -> int:
        return self.fresh_steps * self.epochs

    @property
    def uses_vllm(self) -> bool:
        return self.contender.endswith("vllm")


@dataclass(frozen=True)
class Step:
    seconds: float
    phases: dict[str, float]
    images_encoded: float
    completion_tokens: int


@dataclass(frozen=True)
class Prompt:
    text: str
    images: list[Image.Image]

    @property
    def messages(self) -> list[dict[str, Any]]:
        parts = [{"type": "image", "image": image} for image in self.images]
        content = [*parts, {"type": "text", "text": self.text}] if parts else self.text
        return [{"role": "user", "content": content}]


def reward(ids: Sequence[int]) -> float:
    """Differs between any two completions, so that no group can be skipped."""
    return zlib.crc32(repr(list(ids)).encode()) / 2**32


def reward_of_sample(sample: foveate.Sample) -> float:
    return reward(sample.ids)


def prompts(cell: Cell) -> list[Prompt]:
    """One epoch, in order. No two share an image or the start of their text."""
    rng, count = random.Random(0), cell.fresh_steps * cell.work.prompts
    if not cell.work.images:
        return _text_prompts(cell.model, count, rng)
    question = "Describe what you see in detail."
    return [Prompt(question, [_scene(rng) for _ in range(cell.work.images)]) for _ in range(count)]


def _scene(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (_IMAGE_SIDE, _IMAGE_SIDE), "white")
    for _ in range(6):
        x, y = rng.randrange(_IMAGE_SIDE - 96), rng.randrange(_IMAGE_SIDE - 96)
        ImageDraw.Draw(image).ellipse((x, y, x + 96, y + 96), fill=tuple(rng.randbytes(3)))
    return image


def _text_prompts(model: str, count: int, rng: random.Random) -> list[Prompt]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def grown() -> Prompt:
        prompt, length = Prompt("Write a story with these words:", []), 0
        while length < _TEXT_PROMPT_TOKENS:
            prompt = Prompt(f"{prompt.text} {rng.choice(_WORDS)}", [])
            chat = tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True)
            length = len(chat["input_ids"])
        return prompt

    return [grown() for _ in range(count)]
