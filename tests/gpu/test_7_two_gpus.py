"""NCCL takes one rank on each GPU, so these need two."""

import pytest
import torch

from tests.support.inputs import configure
from tests.support.learning import BACKENDS, assert_gradients_equal_stock
from tests.support.ranks import Ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", BACKENDS)
def test_three_prompts_on_two_ranks(checkpoint, backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ranks = Ranks(2, "cuda")
    config = configure(
        checkpoint("qwen2_5_vl"), "learner.max_tokens_per_pass=64", *BACKENDS[backend]
    )
    try:
        assert_gradients_equal_stock(config, [0, 2, 3], ranks, "cuda")
    finally:
        ranks.close()
