"""Ranks that share their passes: on two GPUs over NCCL, and on one GPU over gloo."""

import pytest
import torch

from tests.gpu.command import assert_learns_colours
from tests.support.inputs import configure, mixed_prompts, random_groups
from tests.support.learning import assert_gradients_equal_stock, expected_gradients, gradients
from tests.support.sliced import PAIRS, attention_errors
from tests.support.stock import relative_error

pytestmark = pytest.mark.gpu


def test_the_all_to_all_around_the_kernel(sharing_ranks, device):
    heads = ((28, 4), (8, 1), (9, 3)) if device == "cuda" else ((3, 1),)
    for error, used_masks in sharing_ranks[0].call(
        attention_errors, heads, 64, torch.bfloat16, device
    ):
        assert error < 1e-2
        assert used_masks == (device == "cpu")


def test_float32_gives_the_stock_gradient(checkpoint, sharing_ranks, device):
    ranks, settings = sharing_ranks
    config = configure(checkpoint("qwen2_5_vl"), *settings, "learner.max_tokens_per_pass=100")
    assert assert_gradients_equal_stock(config, [1, 2, 3], ranks, device) is None


def test_bfloat16_with_deep_stack_features_and_checkpointing(checkpoint, sharing_ranks, device):
    ranks, settings = sharing_ranks
    half = "model.dtype=bfloat16", "learner.gradient_checkpointing=true"
    config = configure(checkpoint("qwen3_vl"), *settings, *half)
    groups = random_groups(mixed_prompts(config))
    found, *_ = ranks.call(gradients, config, groups, device)[0]
    found = {name: torch.tensor(gradient) for name, gradient in found.items()}
    assert relative_error(found, expected_gradients(config, groups, range(4))) < 0.1


@pytest.mark.usefixtures("two_gpus")
def test_reward_rises(checkpoint, tmp_path, show_gpus, device):
    show_gpus(0, 1)
    where = f"cluster.device={device}", "cluster.colocate=true", "rollout.replicas=2"
    model, engine = checkpoint("qwen2_5_vl"), "rollout.engine=transformers"
    assert_learns_colours(tmp_path, model, PAIRS, engine, *where)
