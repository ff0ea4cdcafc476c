"""Estimates of peak memory, from a model's structure on the meta device."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from foveate.config import Config, Part
from foveate.workers.learners import tower
from foveate.workers.learners.fsdp import blocks_of
from foveate.workers.learners.policy import LOGITS_PER_CHUNK
from foveate.workers.models.loading import Pretrained
from foveate.workers.models.parts import parts_of
from foveate.workers.runtime import Runtime

_PROCESS = 0.75 * 2**30  # Python, torch and Transformers
_CUDA_CONTEXT = 1.5 * 2**30  # with the collectives' and the weight update's buffers
_COPIES_OF_LOGITS = 5  # in float32, forward and backward
_ZERO_KEEPS = 10**9  # gathered parameters, by DeepSpeed's default
_CPU_SLACK = 1.15  # freed memory stays in the process


@dataclass(frozen=True)
class Rows:
    """The largest that the data holds."""

    prompt_tokens: int
    item_bytes: int  # what the processor returns for one media item
    stored_bytes: int  # a row's images in the object store


@dataclass(frozen=True)
class Need:
    """Bytes for one process. On CPUs all of it is `host`."""

    gpu: float
    host: float


class Estimator:
    def __init__(self, pretrained: Pretrained, rows: Rows) -> None:
        model, self._rows = pretrained.empty_model(), rows
        parts = parts_of(model, pretrained.family)
        self._sizes: Counter[Part] = Counter()
        self._adapted: Counter[Part] = Counter()  # per unit of a LoRA's rank
        for name, parameter in model.named_parameters():
            self._sizes[parts[name]] += parameter.numel()
            if parameter.ndim == 2 and "layers" in name:
                self._adapted[parts[name]] += sum(parameter.shape)
        self.parameters = self._sizes.total()
        self._block = max(map(_count, blocks_of(model)), default=0)
        self._loose = self.parameters - sum(map(_count, blocks_of(model)))
        self._text = pretrained.config.get_text_config()
        self._vision = getattr(pretrained.config, "vision_config", None)

    def learner(self, config: Config, runtime: Runtime, ranks: int) -> tuple[Need, Need]:
        """At its peak, and between steps."""
        settings, width = config.learner, getattr(torch, runtime.dtype).itemsize
        shards, zero = settings.shard_size or ranks, settings.backend == "deepspeed"
        trained, frozen = self._trained(config)
        reference = (
            self.parameters * width / shards * (config.algorithm.kl > 0 and not config.model.lora)
        )
        optimizer = 12 * trained / shards  # float32 masters and two moments
        gradients = 4 * trained / (1 if zero and settings.zero_stage == 1 else shards)
        if zero:
            weights = (trained + frozen) * width / (shards if settings.zero_stage == 3 else 1)
            live = min(self.parameters, self._loose + _ZERO_KEEPS) * (settings.zero_stage == 3)
            gathered = live * width + 4 * trained / shards  # and the step's flat gradient
        else:
            weights = frozen * width / shards
            kept = self.parameters  # the tower always stays gathered, and all of it on one rank
            if shards > 1 or settings.offload != "none":
                kept += min(0, self._loose + 2 * self._block - self._sizes["language"])
            gathered = kept * width
        away = 0.0
        if settings.offload != "none":
            away = optimizer + gradients
            away += (weights + reference) * (settings.offload == "parameters" or not zero)
        resting = weights + reference + optimizer
        peak = resting + gradients + gathered + self._activations(config, width, ranks)
        if runtime.device == "cpu":
            return Need(0, _PROCESS + _CPU_SLACK * peak), Need(0, _PROCESS + resting)
        loading = 4 * self.parameters / ranks
        parked = resting * runtime.colocated
        on_gpu = Need(_CUDA_CONTEXT + peak - away, _PROCESS + max(away, loading, parked))
        return on_gpu, Need(_CUDA_CONTEXT + max(0, resting + gradients - away), on_gpu.host)

    def engine(self, config: Config, runtime: Runtime, engines: int) -> Need:
        """Per GPU. For vLLM the least that serves one sequence: it fills the rest of its share."""
        if runtime.engine == "server":
            return Need(0, _PROCESS)
        text, width = self._text, getattr(torch, runtime.dtype).itemsize
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        per_token = 2 * text.num_hidden_layers * heads * head * width
        length = self._rows.prompt_tokens + config.max_episode_tokens
        prompts = math.ceil(config.train.prompts_per_step / engines)
        cache = config.max_sequence_tokens * per_token
        working = config.max_sequence_tokens * self._per_token() * width
        if runtime.engine == "transformers":
            episodes = prompts * config.rollout.group_size
            tokens = min(episodes * length, max(config.rollout.max_batch_tokens, length))
            cache = 2 * tokens * per_token  # it is copied as it grows
            if runtime.device == "cpu":  # a group's prompt is held once, and the weights twice
                own = config.max_episode_tokens + self._rows.prompt_tokens / episodes * prompts
                cache = tokens / length * own * per_token + self._sizes["language"] * width
            cache += tokens / length * text.vocab_size * 24  # for sampling
            working = tokens / config.rollout.group_size * self._per_token() * width
        weights, (patches, _, each) = self.parameters * width, self._tower()
        working += 3 * patches * each * width
        need = (weights + cache) / config.rollout.tensor_parallel + working
        if runtime.device == "cuda":
            asleep = weights * runtime.colocated / config.rollout.tensor_parallel
            return Need(_CUDA_CONTEXT + need, 3 * _PROCESS + asleep)
        if runtime.engine == "vllm":  # with its fixed cache, and a packed copy of the weights
            need += 2**30 + _PROCESS
        return Need(0, _PROCESS + _CPU_SLACK * need)

    def weights_beside_a_learner(self, config: Config, runtime: Runtime) -> float:
        width = getattr(torch, runtime.dtype).itemsize
        return self.parameters * width / config.rollout.tensor_parallel

    def preparer(self) -> Need:
        return Need(0, _PROCESS * (1.5 if self._vision else 1) + 4 * self._rows.stored_bytes)

    def object_store(self, config: Config) -> float:
        """The cache, and the batches under way."""
        batch = config.train.prompts_per_step * self._rows.stored_bytes
        cache = min(config.data.cache_mb * 2**20, batch * config.train.steps)
        return max(cache, batch * (2 + config.train.max_staleness))

    def _trained(self, config: Config) -> tuple[int, int]:
        """How many parameters train, and how many do not."""
        parts = [part for part in self._sizes if part not in config.model.freeze]
        if lora := config.model.lora:
            return lora.rank * sum(self._adapted[part] for part in parts), self.parameters
        trained = sum(self._sizes[part] for part in parts)
        return trained, self.parameters - trained

    def _per_token(self) -> int:
        """The values that a language layer keeps for backward."""
        text = self._text
        experts = getattr(text, "num_experts_per_tok", None) or 0
        inner = experts * getattr(text, "moe_intermediate_size", 0) or text.intermediate_size
        return (12 + 2 * experts) * text.hidden_size + 4 * inner

    def _activations(self, config: Config, width: int, ranks: int) -> float:
        """Of a pass or of one media item, whichever is larger; or a pass and the tower's graphs."""
        prompt, episode = self._rows.prompt_tokens, config.max_episode_tokens
        groups = math.ceil(config.train.prompts_per_step / ranks)
        sampled = groups * config.rollout.group_size * episode
        budget = max(config.learner.max_tokens_per_pass, prompt + episode)
        tokens = min(budget, groups * prompt + sampled)

        def stack(layers: int, hidden: int, each: int) -> int:
            recomputed = config.learner.gradient_checkpointing
            return (layers * hidden + 2 * each if recomputed else layers * each) * width

        text, vision = self._text, self._vision
        logits = min(LOGITS_PER_CHUNK, min(sampled, tokens) * text.vocab_size)
        language = tokens * stack(text.num_hidden_layers, text.hidden_size, self._per_token())
        language += logits * 4 * _COPIES_OF_LOGITS
        if vision is None or "vision" in config.model.freeze:
            return language
        patches, layers, each = self._tower()
        item = patches * stack(layers, vision.hidden_size, each)
        if item < tower.KEPT_BYTES and not config.learner.gradient_checkpointing:
            items = groups * max(1, self._rows.stored_bytes // max(1, self._rows.item_bytes))
            return language + min(tower.KEPT_BYTES, items * item)
        return max(language, item)

    def _tower(self) -> tuple[float, int, int]:
        """The largest item's patches, the layers, and the values that each keeps per patch."""
        if (vision := self._vision) is None:
            return 0, 0, 0
        return tower.extent(vision, self._rows.item_bytes / 4)


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
