"""Spreads a step's groups over ranks and passes. Every rank computes the same plan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from foveate.records import Lesson, Media

Pass = list[Lesson]
"""What goes through the language model at once: groups, or parts of groups."""


@dataclass(frozen=True)
class Share:
    """One rank's work. Sharding needs every rank at every call, so one with less makes it up."""

    passes: list[Pass]
    media: list[Media]
    idle_passes: int
    dummies: list[Media]  # to encode for nothing


def plan(lessons: Sequence[Lesson], ranks: int, budget: int, shared: bool) -> list[Share]:
    assigned = assign(lessons, ranks)
    passes = [_fill(own, budget, shared) for own in assigned]
    media = [list({m.key: m for x in own for m in x.media}.values()) for own in assigned]
    fresh = [[item for item in own if item.features is None] for own in media]  # to encode
    smallest = sorted((item for own in fresh for item in own), key=lambda item: item.nbytes)[:1]
    most_passes, most_fresh = max(map(len, passes)), max(map(len, fresh))
    return [
        Share(p, m, most_passes - len(p), smallest * (most_fresh - len(f)))
        for p, m, f in zip(passes, media, fresh, strict=True)
    ]


def cost(lessons: Sequence[Lesson], shared: bool = True) -> int:
    """The tokens in one pass over `lessons`, padding included."""
    if shared:
        return sum(len(x.prompt.ids) + sum(len(e.ids) - 1 for e in x.episodes) for x in lessons)
    rows = [len(x.prompt.ids) + len(e.ids) - 1 for x in lessons for e in x.episodes]
    return len(rows) * max(rows)


def assign(lessons: Sequence[Lesson], ranks: int) -> list[list[Lesson]]:
    """Heaviest first, each to the lightest rank. Groups that share an image stay together, so
    that it is encoded once, unless they would outweigh a rank's fair share."""
    fair = cost(lessons) / ranks
    bundles: list[list[Lesson]] = []
    for cluster in _linked_by_media(lessons):
        bundles.append([])
        for lesson in cluster:
            if bundles[-1] and cost([*bundles[-1], lesson]) > 1.25 * fair:
                bundles.append([])
            bundles[-1].append(lesson)
    assigned: list[list[Lesson]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for bundle in sorted(bundles, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        assigned[lightest] += bundle
        loads[lightest] += cost(bundle)
    return assigned


def _linked_by_media(lessons: Sequence[Lesson]) -> list[list[Lesson]]:
    clusters: list[tuple[set[str], list[Lesson]]] = []
    for lesson in lessons:
        keys, members = {item.key for item in lesson.media}, [lesson]
        apart = []
        for cluster in clusters:
            if keys.isdisjoint(cluster[0]):
                apart.append(cluster)
            else:
                keys, members = keys | cluster[0], cluster[1] + members
        clusters = [*apart, (keys, members)]
    return [members for _, members in clusters]


def _fill(lessons: Sequence[Lesson], budget: int, shared: bool) -> list[Pass]:
    """First fit, largest first. A single episode over the budget gets a pass of its own."""
    pieces = [piece for lesson in lessons for piece in _split(lesson, budget, shared)]
    passes: list[Pass] = []
    for piece in sorted(pieces, key=lambda piece: cost([piece], shared), reverse=True):
        roomy = next((p for p in passes if cost([*p, piece], shared) <= budget), None)
        if roomy is None:
            passes.append([piece])
        else:
            roomy.append(piece)
    return passes


def _split(lesson: Lesson, budget: int, shared: bool) -> Iterator[Lesson]:
    def piece(start: int, stop: int) -> Lesson:
        span = slice(start, stop)
        return replace(lesson, episodes=lesson.episodes[span], advantages=lesson.advantages[span])

    start, count = 0, len(lesson.episodes)
    for index in range(1, count):
        if cost([piece(start, index + 1)], shared) > budget:
            yield piece(start, index)
            start = index
    yield piece(start, count)
