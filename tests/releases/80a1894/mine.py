"""A user's own code, against the public names alone."""

import foveate


def letters(sample):
    return sum(map(ord, sample.completion)) % 7 / 7


class Pictured(foveate.Reward):
    def __init__(self, scale):
        self.scale = scale

    def score(self, samples):
        return [{"score": self.scale * (sum(s.ids) % 3), "images": len(s.images)} for s in samples]


def centred(rewards):
    return [group - group.mean() for group in rewards]


def weighted(tokens):
    return -tokens.advantages * tokens.log_ratio.exp()


class Mine(foveate.Family):
    separate_images = True
