"""Checks numerically whether shared-prefix packing is correct for a model.

In 16 bits two correct forwards differ by rounding, more so in a deep model, so the limit follows
from the noise that is measured on the model itself.

Every rank runs the same number of forwards here, as sharding needs.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from foveate.errors import LossFailed, UserError
from foveate.records import Episode, Ids, Prompt, TrainGroup
from foveate.workers.learners import context_fit
from foveate.workers.learners.common_prefixes import FeatureTokens, until_first_item
from foveate.workers.learners.microbatches import Microbatch
from foveate.workers.learners.packing import Packer
from foveate.workers.learners.rank_model import RankModel
from foveate.workers.learners.vision_pass import StepFeatures
from foveate.workers.models.random_inputs import RandomInputs

_COMPLETION, _START, _SHORTEST_PROMPT = 32, 3, 24  # tokens
_LONGEST_WITH_CLIPS = 4096  # tokens. A padded batch holds the prompt three times, with a mask
_LONGEST_TEXT = 4096  # tokens around its images, for the same reason, under context parallelism
_EXACT = 1e-4  # the limit in float32. All are relative errors of a token's hidden state
_LOGITS_IN_16_BITS, _LEAK_IN_16_BITS = 0.05, 0.01
_MARGIN, _LOOSEST = 3, 0.3  # in 16 bits the limit is a multiple of the measured noise, up to this
_PROMPT = "the prompt"
_LATER = ("the later completions' first tokens", "the second completion", "the next group")

Spans = dict[str, np.ndarray]


class PrefixCheck:
    """Compares shared-prefix packing with a padded batch, and looks for leaks between completions.

    If the model fails, `unpacked_reason` says why, and the learner uses padded batches. Under
    context parallelism the pack is in slices and the padded batch is not, so this checks the slices
    too. Padded batches cannot be sliced, so there a failure is an error.
    """

    def __init__(self, sharded: RankModel, packer: Packer) -> None:
        self._sharded, self._packer = sharded, packer
        self._random_inputs = RandomInputs(sharded.pretrained)
        self.unpacked_reason: str | None = None
        self.has_seen_images = False
        # A dummy microbatch for a rank with less work. It adds nothing to a loss.
        self.dummy_pass = [
            _train_group(self._random_inputs.prompt(2), self._random_inputs.tokens(2))
        ]

    @torch.no_grad()
    def on_text(self, longest: int) -> None:
        """Check the model's logits, and then packing, on random text.

        The prompt crosses any attention window that a sequence of `longest` tokens could cross.
        """
        sharded, pretrained = self._sharded, self._sharded.pretrained
        ids = torch.tensor(self._random_inputs.tokens(8), device=self._sharded.device)
        limit = _EXACT if self._sharded.dtype == torch.float32 else _LOGITS_IN_16_BITS
        ours, upstream = sharded.run("both_logits", ids)
        if ours.shape != upstream.shape or not _errors(ours, upstream).mean() <= limit:
            raise UserError(
                f"model.name: {pretrained.settings.name} changes its logits after the output layer "
                "in a way that Foveate does not know. Describe it in a Family's logits(), and set "
                "model.family."
            )
        text = pretrained.config.get_text_config()
        if reason := context_fit.chunked_attention(text, longest):
            self.unpacked_reason = reason
            sharded.release()
            return
        layers = text.per_layer_config if text.is_heterogeneous else [text]
        windows = (getattr(layer, "sliding_window", None) for layer in layers)
        length = max([_SHORTEST_PROMPT, *(w * 5 // 4 for w in windows if w and w < longest)])
        try:
            self._decide(self._random_inputs.prompt(length), None)
        except (torch.OutOfMemoryError, dist.DistError):
            raise
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            # The input is the same on every rank, so all of them have raised.
            self.unpacked_reason = f"its forward refuses a shared-prefix pack ({error!r})"
        sharded.release()
        self._require_slices(UserError)

    @torch.no_grad()
    def on_images(self, groups: Sequence[TrainGroup], encoded: StepFeatures) -> None:
        """Check packing on the first real images or clips, since a test image would cost an extra
        encode. A long clip is left out, since the check could need more memory than training. So
        is an image after a long text, if ranks share their passes."""
        self.has_seen_images = True
        if self.unpacked_reason is None:
            prompts = [group.prompt for group in groups if group.prompt.media]
            prompts += [
                episode.after(group.prompt)
                for group in groups
                for episode in group.episodes
                if episode.media and not group.prompt.media
            ]
            prompts = [p for p in prompts if not p.clips or len(p.ids) <= _LONGEST_WITH_CLIPS]
            if self._sharded.context:  # a whole prompt may not fit on one rank
                model = self._sharded.pretrained
                ids = FeatureTokens(model.image_token_id, model.video_token_id)
                prompts = [
                    p if len(p.ids) <= _LONGEST_WITH_CLIPS else until_first_item(p, ids)
                    for p in prompts
                ]
                slots = model.feature_token_ids
                prompts = [p for p in prompts if (~np.isin(p.ids, slots)).sum() <= _LONGEST_TEXT]
            self._decide(
                min(prompts, key=lambda p: len(p.ids), default=self._random_inputs.prompt(4)),
                encoded,
            )
            self._require_slices(LossFailed)

    def _require_slices(self, error: type[UserError]) -> None:
        """Raise if the check has failed under context parallelism. All ranks know by now."""
        if self._sharded.context and self.unpacked_reason:
            reason = f"that needs shared-prefix packing, but {self.unpacked_reason}"
            raise error(context_fit.refusal(self._sharded.pretrained, reason))

    def _decide(self, prompt: Prompt, encoded: StepFeatures | None) -> None:
        """Run the comparisons on `prompt`, and set `unpacked_reason` if they fail on any rank."""
        first, other, second = (self._random_inputs.tokens(_COMPLETION) for _ in range(3))
        neighbour = _train_group(self._random_inputs.prompt(5), second)
        groups = [_train_group(prompt, first, second), neighbour]
        padded = self._hidden(groups, encoded, shared=False)
        shared = self._hidden(groups, encoded, shared=True)
        changed = self._hidden(
            [_train_group(prompt, other, second), neighbour], encoded, shared=True
        )
        noise = None
        if self._sharded.dtype != torch.float32:
            noise = _errors(self._hidden(groups, encoded, shared=False, jitter=True), padded)
        spans = _spans(prompt, self._sharded.pretrained.feature_token_ids)
        leak = _leak(_errors(changed, shared), noise, spans, bool(self._sharded.context))
        problem = leak or _mismatch(_errors(shared, padded), noise, spans)
        problems: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(problems, problem)
        self.unpacked_reason = next(filter(None, problems), None)

    @torch.compiler.set_stance("force_eager")  # a check is not worth compiling
    def _hidden(
        self, groups: Microbatch, encoded: StepFeatures | None, shared: bool, jitter: bool = False
    ) -> Tensor:
        """Return the last hidden states of the first prompt, then of the tokens that predict.

        `jitter` perturbs embeddings and features by one rounding error, so that all later roundings
        differ too. That measures the model's noise.
        """
        sharded, pack = self._sharded, self._packer.pack(groups, shared, reads_prompt=True)
        images = encoded.lookup(pack, sharded.dtype, sharded.device) if encoded else []
        with sharded.model.get_input_embeddings().register_forward_hook(
            lambda module, inputs, output: _jittered(output) if jitter else output
        ):
            images = tree_map(_jittered, images) if jitter else images
            return pack.gathered(sharded.run("hidden", pack.inputs, images, pack.read))


def _jittered(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    random = torch.randn(x.shape, device=x.device, generator=torch.Generator(x.device))
    return (x * (1 + random * torch.finfo(x.dtype).eps / 2)).to(x.dtype)


def _errors(actual: Tensor, expected: Tensor) -> np.ndarray:
    """Return the relative error of each token."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return errors.cpu().numpy()


def _spans(prompt: Prompt, feature_token_ids: Sequence[int]) -> Spans:
    """Return the sets of tokens to judge separately, since a fault may show in only a few."""
    tokens, in_image = np.arange(len(prompt.ids)), np.isin(prompt.ids, feature_token_ids)
    # A completion's first token is predicted by its prompt's last.
    completions = len(tokens) + np.arange(3 * _COMPLETION).reshape(3, -1)[:, 1:]
    spans = {
        _PROMPT: tokens,
        "the images": tokens[in_image],
        "the prompt's end": tokens[-max(len(tokens) // 5, 8) :],  # beyond a window
        "the first completion": completions[0],
        "the completions' first tokens": completions[:, :_START].flatten(),
        _LATER[0]: completions[1:, :_START].flatten(),
        _LATER[1]: completions[1],
        _LATER[2]: completions[2],
    }
    return {name: span for name, span in spans.items() if len(span)}


def _leak(
    errors: np.ndarray, noise: np.ndarray | None, spans: Spans, is_sliced: bool
) -> str | None:
    """Describe a leak from the first completion into later tokens, or return None.

    `errors` are the effect of changing the first completion. If that left the prompt equal bit for
    bit, the kernels round each token independently, and no noise needs to be allowed for. That
    does not follow on slices, where the prompt may lie on other ranks than the completion.
    """
    later = {name: spans[name] for name in _LATER}
    if noise is not None and not is_sliced and not errors[spans[_PROMPT]].any():
        excess = _excess(errors, 0 * noise, later, _LEAK_IN_16_BITS)
    else:
        excess = _excess(errors, noise, later, _EXACT / 5)
    return excess and f"one completion leaks into the next ({excess})"


def _mismatch(errors: np.ndarray, noise: np.ndarray | None, spans: Spans) -> str | None:
    """Describe how packing differs from a padded batch, or return None if they agree."""
    excess = _excess(errors, noise, spans, _EXACT)
    return excess and f"packing gives different results from a padded batch ({excess})"


def _excess(errors: np.ndarray, noise: np.ndarray | None, spans: Spans, least: float) -> str | None:
    """Describe the span whose error is furthest over its limit, or return None if none is over.

    With noise the median counts, since one rounding can send an MoE's token to other experts.
    """
    over = []
    for name, span in spans.items():
        if noise is None:
            error, limit = errors[span].mean(), least
        else:
            floor = max(np.median(noise[span]), np.median(noise[-3 * _COMPLETION :]))
            error, limit = np.median(errors[span]), np.clip(_MARGIN * floor, least, _LOOSEST)
        if not error <= limit:
            text = f"relative error {error:.2g} in {name}, over the limit of {limit:.2g}"
            over.append((error / limit, text))
    return max(over)[1] if over else None


def _train_group(prompt: Prompt, *completions: Ids) -> TrainGroup:
    episodes = tuple(
        Episode(ids, np.zeros(len(ids), "f"), np.zeros(len(ids), bool), 0 * ids, "", "length")
        for ids in completions
    )
    return TrainGroup(prompt, episodes, (None,) * len(episodes))
