"""Reads rows, decodes and processes images and clips, and builds prompts."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import ray

from foveate.actors.job_paths import portable
from foveate.actors.process import HEARTBEAT
from foveate.config import Config
from foveate.errors import BadRow
from foveate.records import (
    Clip,
    Demonstration,
    Example,
    ImageSource,
    Media,
    Picture,
    Prompt,
    RawObservation,
    VideoSource,
)
from foveate.workers.data import stream
from foveate.workers.data.difficulty import Difficulties, RowResult, Tally
from foveate.workers.data.splits import Purpose
from foveate.workers.data.video_decoders import MOST_DECODERS, Decoders
from foveate.workers.data.video_views import View, viewed
from foveate.workers.preflight.model_profile import ModelProfile
from foveate.workers.runtime import Runtime

DECODING = "decoding"
"""The concurrency group whose threads wait for video decoders, while other calls go on."""


@ray.remote(concurrency_groups={HEARTBEAT: 1, DECODING: MOST_DECODERS})
class PreparerActor:
    """Runs the stages that turn a row into a prompt.

    Each image's arrays are a separate return value, so that the driver owns them in the object
    store without fetching them.
    """

    def start(self, config: Config, runtime: Runtime) -> bool:
        """Load the processor, and return whether it takes a row's images one by one."""
        from foveate.workers.preflight.compatibility import verify_setup
        from foveate.workers.prompts.preparer import Preparer  # the driver never imports torch

        self._config, self._learning = config, runtime.learning
        self._preparer = Preparer(config, _fetch, Decoders().decode)
        verify_setup(config, runtime, self._preparer.pretrained)
        self._streams: dict[str, Iterator[Example | BadRow]] = {}
        return self._preparer.pretrained.family.separate_images

    def profile(self) -> ModelProfile:
        """Return the model's sizes, for the driver's memory estimate."""
        from foveate.workers.preflight.profiling import profile_of

        teacher = self._config.algorithm.teacher if self._learning else None
        return profile_of(self._preparer.pretrained, teacher, self._config.max_sequence_tokens)

    def open_training_rows(
        self,
        start: int,
        versions: stream.DataVersions,
        streams: stream.StreamPositions,
        difficulties: np.ndarray | None,
    ) -> stream.DataVersions:
        """Go to a data position, and return the files' versions, for the next call to compare."""
        config, settings = self._config, self._config.difficulty
        self._difficulties = Difficulties(settings, difficulties) if settings else None
        self._training = stream.training_rows(
            config.data,
            config.train.seed,
            start,
            versions,
            streams,
            supervised=config.reads_replies("train"),
            by_size=config.mixes_by_size,
            difficulties=self._difficulties,
        )
        self._streams["train"] = self._training
        return versions

    def stream_positions(self) -> stream.StreamPositions:
        return self._training.positions()

    def add_results(self, results: Sequence[RowResult]) -> None:
        if self._difficulties:
            self._difficulties.add(results)

    def take_tally(self) -> Tally:
        return self._training.take_tally()

    def open_evaluation_rows(
        self, versions: stream.DataVersions, purpose: Purpose = "eval"
    ) -> stream.DataVersions:
        supervised = self._learning and self._config.reads_replies(purpose)
        self._streams["eval"] = stream.each_row(self._config.data, purpose, versions, supervised)
        return versions

    def draw(self, role: str, count: int) -> list[Example | BadRow]:
        """Return up to `count` more rows of the "train" or the "eval" stream."""
        rows = itertools.islice(self._streams[role], count)
        return [row if isinstance(row, BadRow) else _for_any_node(row) for row in rows]

    def decode(self, sources: Sequence[ImageSource]) -> tuple[Any, ...]:
        """Return a list of pictures, followed by the pixels of each."""
        return _records_then_arrays(self._preparer.decode, sources)

    def process(self, items: Sequence[Sequence[Picture]], *pixels: Any) -> tuple[Any, ...]:
        """Return a list of media items, followed by the processor's outputs for each."""
        arrays = iter(pixels)

        def one(item: Sequence[Picture]) -> tuple[Media, Any]:
            media, outputs = self._preparer.process([replace(p, pixels=next(arrays)) for p in item])
            return replace(media, pictures=()), outputs

        return _records_then_arrays(one, items)

    def decode_clip(self, source: VideoSource) -> tuple[Any, ...]:
        """Return a clip, and its frames."""
        if source.data is not None:
            source = _fetch(source.data)
        outcome = _or_bad_row(self._preparer.decode_clip, source)
        return (outcome, None) if isinstance(outcome, BadRow) else outcome

    def view_clip(self, clip: Clip, frames: Any, view: View) -> tuple[Any, ...]:
        record, changed = viewed(clip, frames, view)
        return record, changed.copy()

    def process_clip(self, clip: Clip, frames: Any) -> tuple[Any, ...]:
        """Return a list of the clip's items, followed by the processor's outputs for each."""
        outcome = _or_bad_row(self._preparer.process_clip, replace(clip, pixels=frames))
        if isinstance(outcome, BadRow):
            return outcome, *[None] * clip.item_count
        items, outputs = zip(*outcome, strict=True)
        return list(items), *outputs

    def render(self, rows: Sequence[tuple[Example, Sequence[Media]]]) -> list[Prompt | BadRow]:
        """Build prompts, and return them without their media.

        The caller has those already, and every reference that is sent costs it time.
        """
        prompts = (_or_bad_row(self._preparer.render, *row) for row in rows)
        return [each if isinstance(each, BadRow) else replace(each, media=()) for each in prompts]

    def render_with_clips(
        self, example: Example, media: Sequence[Media], clips: Sequence[Clip]
    ) -> tuple[Prompt, list[int]] | BadRow:
        """Return a prompt without its media, and the indices that put `media` in token order."""
        if isinstance(prompt := _or_bad_row(self._preparer.render, example, media, clips), BadRow):
            return prompt
        return _without_media(prompt, media)

    def demonstrations(
        self, rows: Sequence[tuple[Example, Sequence[Media], Sequence[Clip]]]
    ) -> list[tuple[Demonstration, list[list[int]]] | BadRow]:
        """Tokenize rows with their own replies, and return each as `render_with_clips` does, with
        the indices for each of its sequences."""

        def one(example: Example, media: Sequence[Media], clips: Sequence[Clip]) -> Any:
            whole = self._preparer.demonstration(example, media, clips)
            bare, orders = zip(*(_without_media(x, media) for x in whole.sequences), strict=True)
            return replace(whole, sequences=bare), list(orders)

        return [_or_bad_row(one, *row) for row in rows]

    def image_counts(self, example: Example) -> list[int]:
        return self._preparer.image_counts(example)

    def context(
        self, example: Example, media: Sequence[Media], clips: Sequence[Clip], is_first: bool
    ) -> tuple[Prompt, list[int], int]:
        """Return a sequence's prompt as `render_with_clips` does, and the tokens left after it."""
        prompt, room = self._preparer.context(example, media, clips, is_first)
        return *_without_media(prompt, media), room

    def observe(
        self,
        origin: str,
        stop_id: int | None,
        observations: Sequence[RawObservation],
        media: Sequence[Media],
        template_args: Mapping[str, Any],
    ) -> Prompt:
        """Return the tokens of an observation that follows a reply, without its media."""
        prompt = self._preparer.observe(origin, stop_id, observations, media, template_args)
        return replace(prompt, media=())


def _without_media(prompt: Prompt, media: Sequence[Media]) -> tuple[Prompt, list[int]]:
    index_of = {id(item): index for index, item in enumerate(media)}
    return replace(prompt, media=(), clips=()), [index_of[id(item)] for item in prompt.media]


def _fetch(value: Any) -> Any:
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value


def _for_any_node(row: Example) -> Example:
    images, videos = tuple(map(_stored, row.images)), tuple(map(_stored_video, row.videos))
    return replace(row, images=images, videos=videos)


def _stored_video(source: VideoSource) -> VideoSource:
    """Make a video readable on any node. Unless it is a file or a URL, the whole source becomes
    one object, so that the driver handles neither bytes nor a long list of frames."""
    if source.location:
        return replace(source, location=portable(source.location))
    frames = (replace(x, location=x.location and portable(x.location)) for x in source.frames)
    return VideoSource(source.key, data=ray.put(replace(source, frames=tuple(frames))))


def _stored(source: ImageSource) -> ImageSource:
    """Make an image readable by a preparer on any node."""
    if source.location:
        return replace(source, location=portable(source.location))
    return replace(source, data=ray.put(source.data))


def _records_then_arrays(stage: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    outcomes = (_or_bad_row(stage, each_input) for each_input in inputs)
    pairs = [(each, None) if isinstance(each, BadRow) else each for each in outcomes]
    records, arrays = zip(*pairs, strict=True)
    return list(records), *arrays


def _or_bad_row(stage: Callable[..., Any], *arguments: Any) -> Any:
    """Call `stage`, and return any `BadRow` instead of raising it, so the other rows go on."""
    try:
        return stage(*arguments)
    except BadRow as error:
        return error.with_traceback(None)
