"""GRPO in one process on stock Transformers, doing each thing once: the work without a system."""

from typing import Any

import torch
from transformers import DynamicCache

from benchmarks.speed import stock, work
from benchmarks.speed.work import GROUP_SIZE, Cell, Prompt, Step


def _features(model: Any, inputs: Any) -> torch.Tensor:
    pixels = {key: inputs[key] for key in inputs if key.startswith("pixel_")}
    return model.model.get_image_features(**pixels, return_dict=True).pooler_output


def _forked(cache: DynamicCache) -> DynamicCache:
    """Each prompt's keys and values, once for each of its completions."""
    fork = DynamicCache()
    for index, layer in enumerate(cache.layers):
        keys, values = (t.repeat_interleave(GROUP_SIZE, 0) for t in (layer.keys, layer.values))
        fork.update(keys, values, index)
    return fork


@torch.no_grad()
def _sample(model: Any, logits: torch.Tensor, cache: DynamicCache, length: int) -> torch.Tensor:
    tokens = [torch.multinomial(logits[:, -1].float().softmax(-1), 1)]
    while len(tokens) < length:
        logits = model(input_ids=tokens[-1], past_key_values=cache).logits
        tokens.append(torch.multinomial(logits[:, -1].float().softmax(-1), 1))
    return torch.cat(tokens, 1)


def _loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    rewards = torch.tensor([work.reward(ids) for ids in tokens.tolist()], device=tokens.device)
    rewards = rewards.view(-1, GROUP_SIZE)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    surprise = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), tokens.flatten(), reduction="none"
    )
    return (surprise.view_as(tokens) * advantages.view(-1, 1)).mean()


def run(cell: Cell) -> list[Step]:
    model, processor = stock.load(cell)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, work.LEARNING_RATE, weight_decay=0, fused=True)
    prompts, size = work.prompts(cell), cell.work.prompts
    meter = stock.Meter(cell, processor, prompts[0])
    meter.watch(model)
    kept: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def embedded(start: int, batch: list[Prompt]) -> torch.Tensor:
        if start in kept:
            ids, features = kept[start]
        else:
            inputs = processor.apply_chat_template(
                [prompt.messages for prompt in batch],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            ).to(cell.device)
            ids = inputs["input_ids"]  # of one length, so there is no padding
            features = _features(model, inputs) if cell.work.images else None
            if features is not None and not features.requires_grad:
                kept[start] = ids, features
        embeddings = model.get_input_embeddings()(ids)
        if features is None:
            return embeddings
        places = (ids == model.config.image_token_id).unsqueeze(-1)
        return embeddings.masked_scatter(places, features.to(embeddings.dtype))

    for start in list(range(0, len(prompts), size)) * cell.epochs:
        with torch.autocast(cell.device, torch.bfloat16, cell.dtype == "bfloat16", False):
            with meter.phase("rollout"):  # the prompt's one pass keeps its graph for the update
                embeddings = embedded(start, prompts[start : start + size])
                prefill = model(inputs_embeds=embeddings, use_cache=True, logits_to_keep=1)
                first, cache = (
                    prefill.logits.repeat_interleave(GROUP_SIZE, 0),
                    prefill.past_key_values,
                )
                tokens = _sample(model, first, _forked(cache), cell.work.new_tokens)
            rest = model(input_ids=tokens[:, :-1], past_key_values=_forked(cache)).logits
            loss = _loss(torch.cat([first, rest], 1), tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        meter.completion_tokens = tokens.numel()
        meter.end_step()
    return meter.steps
