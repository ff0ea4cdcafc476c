"""Clips in the learner and the Transformers engine."""

from dataclasses import replace

import pytest

from tests.context_parallel.test_learner import encode_and_count
from tests.support.learning import gradients
from tests.support.rig import Rig
from tests.support.videos import video_config, video_prompts
from tests.workers.test_features import FROZEN, distinct, with_features
from tests.workers.test_video_learning import (
    assert_a_long_clip_trains_in_little_room,
    assert_equals_stock,
    groups_and_gradients,
)

FAMILIES = pytest.mark.parametrize(
    "family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "smolvlm2"]
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_rank")]


@FAMILIES
def test_a_long_clip_in_pieces_gives_the_stock_gradient(checkpoint, device, family):
    assert_a_long_clip_trains_in_little_room(video_config(checkpoint(family)), device=device)


@FAMILIES
def test_parity_holds_in_bfloat16(checkpoint, device, family):
    config = video_config(checkpoint(family), "model.dtype=bfloat16")
    with Rig(config, device=device) as rig:
        prompts = video_prompts(config)
        for _ in range(2):
            update = rig.step(prompts)
            assert 0 < update.grad_norm < float("inf")
            assert update.logprob_gap < 0.1
            assert (update.videos_encoded, update.unpacked_reason) == (3, None)


def test_ranks_that_share_their_passes_encode_a_clip_together(checkpoint, sharing_ranks, device):
    (ranks, settings), model = sharing_ranks, checkpoint("qwen3_vl")
    config = video_config(model, FROZEN, *settings)
    groups, expected = groups_and_gradients(video_config(model, FROZEN), [1, 4])
    prompts, features = [group.prompt for group in groups], {}
    for _, own, pieces in ranks.call(encode_and_count, config, distinct(prompts), device):
        assert pieces
        features |= own
    prompts = with_features(prompts, features)
    groups = [replace(x, prompt=prompt) for x, prompt in zip(groups, prompts, strict=True)]
    assert_equals_stock(ranks.call(gradients, config, groups, device)[0], expected)
