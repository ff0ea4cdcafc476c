"""Features, checkpoints and refusals of ranks that share their passes."""

from dataclasses import replace
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from foveate.errors import LossFailed, UserError
from foveate.records import loaded
from foveate.workers.learners import dealt_features, prefix_check
from foveate.workers.learners.context_fit import verify_context_parallel
from foveate.workers.learners.feature_encoder import FeatureEncoder
from foveate.workers.learners.learner import Learner
from foveate.workers.learners.mesh import Mesh, heads_per_rank
from foveate.workers.learners.packing import Packer
from foveate.workers.learners.policy import Policy
from foveate.workers.learners.slices import Slices
from foveate.workers.models.loading import Pretrained
from foveate.workers.preflight.profiling import profile_of
from foveate.workers.prompts.preparer import Preparer
from tests import tiny
from tests.support.inputs import configure, example, mixed_prompts, picture, random_groups
from tests.support.learning import gradients, learner_for
from tests.support.sliced import PAIRS
from tests.support.videos import video_config, video_prompts, video_rows
from tests.workers.test_checkpoint import train
from tests.workers.test_features import FROZEN, RUNTIME, distinct, encoded, with_features
from tests.workers.test_video_learning import assert_equals_stock, groups_and_gradients

RANKS = pytest.mark.ranks

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize(
    ("model", "expected"),
    [((28, 4, 8), (4, 1)), ((28, 4, 2), (14, 2)), ((16, 2, 4), (4, 1)), ((9, 3, 2), (5, 5))],
)
def test_a_rank_gets_the_fewest_heads(model, expected):
    assert heads_per_rank(*model) == expected


def test_items_are_handed_over_by_each_set_in_turn():
    taken = ["".join(Mesh(4, 2).in_turn("abcde", rank)) for rank in range(4)]
    assert taken == ["ae", "c", "b", "d"]


def encode_and_count(config, items, device="cpu"):
    """Return the sizes, what this rank hands over, and how many pieces it has encoded."""
    encoder = FeatureEncoder(learner_for(config, device), loaded)
    with mock.patch.object(Policy, "encode", autospec=True, side_effect=Policy.encode) as tower:
        sizes = encoder.encode(items)
    return sizes, encoder.encoded, sum(len(call.args[2]) for call in tower.call_args_list)


@RANKS
def test_a_set_encodes_a_clip_for_the_engines_and_trains_on_its_features(checkpoint, ranks):
    alone, shared = (video_config(checkpoint("qwen3_vl"), FROZEN, *x) for x in ([], [PAIRS]))
    groups, expected = groups_and_gradients(alone, [1, 4])
    items = distinct(group.prompt for group in groups)
    whole, found = encoded(learner_for(alone), items), {}
    results = ranks.call(encode_and_count, shared, items)
    for rank, (sizes, own, pieces) in enumerate(results):
        assert set(own) == {item.key for item in Mesh(len(results), 2).in_turn(items, rank)}
        assert sizes == [whole[item.key].nbytes for item in items]
        assert 0 < pieces <= (sum(item.pieces for item in items) + 1) / 2
        found |= own
    for key, stored in whole.items():
        np.testing.assert_equal(found[key].layout, stored.layout)
        np.testing.assert_equal(tree_leaves(found[key].arrays), tree_leaves(stored.arrays))
    prompts = with_features([group.prompt for group in groups], found)
    groups = [replace(x, prompt=prompt) for x, prompt in zip(groups, prompts, strict=True)]
    assert_equals_stock(ranks.call(gradients, shared, groups)[0], expected)


def fetched_in_a_probe(config, groups):
    """Return the keys of the items whose pixels this rank fetches, and the probe."""
    keys, fetched = {id(x.outputs): x.key for group in groups for x in group.media}, set()
    learner = Learner(config, RUNTIME, lambda ref: fetched.add(keys[id(ref)]) or ref)
    return fetched, learner.probe(groups)


@RANKS
def test_each_rank_fetches_only_its_own_frames_and_a_probe_counts_once(checkpoint, two_ranks):
    alone, shared = (video_config(checkpoint("smolvlm2"), *x) for x in ([], [PAIRS]))
    groups = random_groups(video_prompts(alone, video_rows()[1:2]))
    (first, probe), (second, _) = two_ranks.call(fetched_in_a_probe, shared, groups)
    every, expected = fetched_in_a_probe(alone, groups)
    assert (len(first), len(second), first | second) == (4, 4, every)
    assert vars(probe) == pytest.approx(vars(expected), rel=1e-5)


@RANKS
def test_a_checkpoint_resumes_at_another_value(checkpoint, two_ranks, tmp_path):
    alone, shared = (configure(checkpoint("smolvlm"), *x) for x in ([], [PAIRS]))
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    saved = two_ranks.call(train, shared, [1], None, first)[0]
    np.testing.assert_equal(train(alone, [], first), saved)
    two_ranks.call(train, alone, [2], first, second)
    onward, straight = two_ranks.call(train, shared, [4], second)[0], train(alone, [1, 2, 4])
    name = "model.connector.modality_projection.proj.weight"
    moved = np.abs(saved[name] - straight[name]).mean()
    assert np.abs(onward[name] - straight[name]).mean() < 1e-3 * moved


@pytest.mark.parametrize(
    ("family", "text", "reason"),
    [
        ("qwen3_5", None, "linear attention"),
        ("gemma3", None, "padded batches"),
        ("llama4", {"attention_chunk_size": 512}, "chunks of 512 tokens"),
        (
            "text",
            {
                "max_position_embeddings": 512,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
            },
            "beyond 512 tokens",
        ),
    ],
)
def test_a_model_is_refused_without_its_weights(tmp_path, family, text, reason):
    folder = tiny.build(family, tmp_path, text=text)
    (folder / "model.safetensors").unlink()
    alone, shared = configure(str(folder)), configure(str(folder), PAIRS)
    verify_context_parallel(alone, pretrained := Pretrained(alone.model))
    with pytest.raises(UserError, match=f"{reason}.*Set learner.context_parallel=1"):
        verify_context_parallel(shared, pretrained)
    assert not profile_of(pretrained, longest=shared.max_sequence_tokens).can_slice
    assert profile_of(pretrained, longest=512).can_slice == ("512" in reason)


def test_so_is_a_teacher(checkpoint):
    config = configure(checkpoint("qwen3_vl"), PAIRS, f"algorithm.teacher={checkpoint('qwen3_5')}")
    with pytest.raises(UserError, match=f"{checkpoint('qwen3_5')} among ranks: its linear"):
        verify_context_parallel(config, Pretrained(config.model))


def error_with_a_fault(config, groups, fault):
    """Return the error of a learner whose slices are wrong, in all tokens or only in images."""
    own, in_form = Slices.own, dealt_features._in_form
    patch = {
        "text": mock.patch.object(Slices, "own", lambda *given: own(*given).flip(-1)),
        "images": mock.patch.object(dealt_features, "_in_form", lambda x, y: in_form(-x, y)),
    }[fault]
    with patch, pytest.raises(UserError) as error:
        learner_for(config).train(groups, 1)
    dist.barrier()  # the ranks are still in step
    return error.value


@RANKS
@pytest.mark.parametrize(("fault", "kind"), [("text", UserError), ("images", LossFailed)])
def test_a_model_that_fails_the_check_on_slices_is_an_error(checkpoint, two_ranks, fault, kind):
    config = configure(checkpoint("llava"), PAIRS)
    groups = random_groups(mixed_prompts(config)[:1])
    for error in two_ranks.call(error_with_a_fault, config, groups, fault):
        assert type(error) is kind
        assert "needs shared-prefix packing, but" in str(error) and "relative error" in str(error)
        assert "Set learner.context_parallel=1" in str(error)


def test_on_slices_an_unchanged_prompt_does_not_make_rounding_a_leak():
    later = np.arange(24, 120)
    spans = {prefix_check._PROMPT: np.arange(24)} | dict.fromkeys(prefix_check._LATER, later)
    noise, errors = np.full(120, 0.02), np.zeros(120)
    errors[later] = 0.02
    assert "leaks" in prefix_check._leak(errors, noise, spans, is_sliced=False)
    assert prefix_check._leak(errors, noise, spans, is_sliced=True) is None
    assert "leaks" in prefix_check._leak(5 * errors, noise, spans, is_sliced=True)


def checked_whole(config, groups):
    """Return the images of each prompt that a probe's check runs on one rank."""
    learner = learner_for(config)
    with (
        mock.patch.object(prefix_check, "_LONGEST_WITH_CLIPS", 10),
        mock.patch.object(Packer, "_padded", autospec=True, side_effect=Packer._padded) as padded,
    ):
        learner.probe(groups)
    return [len(call.args[1][0].prompt.media) for call in padded.call_args_list]


@RANKS
def test_the_check_takes_only_the_first_image_of_a_long_prompt(checkpoint, two_ranks):
    config = configure(checkpoint("qwen2_5_vl"), PAIRS)
    groups = random_groups(mixed_prompts(config)[1:2])
    assert two_ranks.call(checked_whole, config, groups) == [[1], [1]]


def longest_checked_whole(config, groups):
    """Return the tokens of the longest prompt that a probe's check runs on one rank."""
    learner = learner_for(config)
    with (
        mock.patch.multiple(prefix_check, _LONGEST_WITH_CLIPS=100, _LONGEST_TEXT=100),
        mock.patch.object(Packer, "_padded", autospec=True, side_effect=Packer._padded) as padded,
    ):
        learner.probe(groups)
    return max(len(call.args[1][0].prompt.ids) for call in padded.call_args_list)


@RANKS
def test_the_check_leaves_out_an_image_after_a_long_text(checkpoint, two_ranks):
    config, row = configure(checkpoint("qwen2_5_vl"), PAIRS), example("Why? " * 120, [picture(0)])
    text_first = ({"role": "user", "content": row.messages[0]["content"][::-1]},)
    prompt = Preparer(config, loaded).prepare(replace(row, messages=text_first))
    assert len(prompt.ids) > 120
    assert max(two_ranks.call(longest_checked_whole, config, random_groups([prompt]))) <= 100


def seconds_that_replicas_wait(config):
    backend = learner_for(config).sharded.backend
    backend.set_timeout(timedelta(hours=2))
    group = backend._mesh.get_group("replicate")
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


@RANKS
def test_replicas_wait_for_each_other_as_long_as_the_run_allows(checkpoint, two_ranks):
    config = configure(checkpoint("text"), "learner.shard_size=1")
    assert two_ranks.call(seconds_that_replicas_wait, config) == [7200] * 2
