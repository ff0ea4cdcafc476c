"""The fused output layer, and compiled blocks."""

import pytest
import torch

from foveate.records import Sampling
from foveate.workers.learners import output_layer, policy
from tests.support.inputs import configure, mixed_prompts, random_groups
from tests.support.learning import expected_gradients, gradients
from tests.support.stock import relative_error
from tests.workers import test_output_layer as cases

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sampling", cases.SAMPLINGS)
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_the_output_layer_equals_the_reference(device, family, sampling):
    cases.assert_equals_the_reference(family, sampling, device)


@pytest.mark.parametrize(("dtype", "family"), cases.HALVES, ids=str)
def test_its_chunks_add_up_in_float32_in_place(device, dtype, family):
    cases.assert_chunks_add_no_rounding(dtype, family, device)
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
        assert output_layer._adds_in_place(dtype, torch.device(device))


def test_it_never_waits_for_the_gpu_at_a_real_vocabulary(device):
    if device != "cuda":
        pytest.skip("only a GPU runs ahead of the host")
    leaves, targets, gradient = cases.inputs(4000, torch.bfloat16, device, 256, 152064)
    layer = output_layer.OutputLayer(cases.PLAIN, Sampling(1, 0.8), cases.BANNED.to(device))
    chunking = policy.chunking(152064, device, checkpointing=True)
    try:
        for mode in "default", "error":  # the first call tries addmm, and reads its result
            torch.cuda.set_sync_debug_mode(mode)
            layer(*leaves, targets, chunking, True)[0].backward(gradient)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.usefixtures("one_rank")
def test_compiled_blocks_give_the_stock_gradient_in_bfloat16(checkpoint, device):
    settings = "learner.compile=true", "learner.gradient_checkpointing=true", "model.dtype=bfloat16"
    config = configure(checkpoint("qwen2_5_vl"), *settings, "learner.max_tokens_per_pass=200")
    groups = random_groups(mixed_prompts(config))
    found, _, unpacked_reason = gradients(config, groups, device)
    found = {name: torch.tensor(gradient) for name, gradient in found.items()}
    assert unpacked_reason is None
    assert relative_error(found, expected_gradients(config, groups, range(4))) < 0.1
