"""Reads a `ModelProfile` from a model's structure on the meta device."""

import contextlib
from collections import Counter
from itertools import product
from typing import Any

from foveate.config import Part
from foveate.errors import UserError
from foveate.family import Family
from foveate.workers.learners import vision_pass
from foveate.workers.learners.backends.units import Units, parameters_in
from foveate.workers.learners.context_fit import obstacle
from foveate.workers.learners.policy import chunking
from foveate.workers.models import image_batches
from foveate.workers.models.adapters import adapter_of
from foveate.workers.models.families.built_in import BuiltInFamily
from foveate.workers.models.linear_attention import fast_kernels_installed
from foveate.workers.models.loading import Pretrained
from foveate.workers.models.parts import parts_of
from foveate.workers.models.routing import Routing
from foveate.workers.models.teachers import open_teacher
from foveate.workers.preflight.model_profile import Attention, Logits, ModelProfile, Tower


def profile_of(
    pretrained: Pretrained, teacher: str | None = None, longest: int | None = None
) -> ModelProfile:
    """Return a model's profile, given the run's LoRA, frozen parts and teacher.

    `longest` is the run's limit on a sequence's tokens. It defaults to the model's own.
    """
    model, family, adapter = pretrained.empty_model(), pretrained.family, adapter_of(pretrained)
    parts, sizes, adapted = parts_of(model, family), Counter[Part](), Counter[Part]()
    lora = pretrained.settings.lora
    named = adapter.config.target_modules if adapter and lora and lora.targets else None
    for name, parameter in model.named_parameters():
        sizes[parts[name]] += parameter.numel()
        is_linear = parameter.ndim == 2 and ("layers" in name or "blocks" in name)
        if name.removesuffix(".weight") in named if named else is_linear:
            adapted[parts[name]] += sum(parameter.shape)
    units = Units.of(model)
    blocks = [sum(p.numel() for p in block.parameters()) for block in units.tower + units.language]
    trainable = {parts[f"{n}.weight"] for n in adapter.config.target_modules} if adapter else sizes
    text = pretrained.config.get_text_config()
    vision = getattr(pretrained.config, "vision_config", None)
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    configs = text.per_layer_config if text.is_heterogeneous else [text] * len(kinds)
    layers = list(zip(configs, kinds, strict=True))
    heads = sorted({layer.num_attention_heads for layer, _ in layers})
    taught = profile_of(open_teacher(teacher, pretrained), longest=longest) if teacher else None
    whole_clips = isinstance(family, BuiltInFamily) and (
        family.clip_modality == "video" and not family.vllm_splits_clips
    )
    return ModelProfile(
        sizes=sizes,
        adapted=adapted,
        block=max(blocks, default=0),
        loose=sizes.total() - sum(blocks),
        kept_tower=sum(each.numel() for each in parameters_in(units.tower)) * units.keeps_tower,
        layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        vocabulary=text.vocab_size,
        heads=(*heads, *filter(None, [getattr(text, "linear_num_key_heads", None)])),
        cached=sum(
            _cached_by_a_layer(layer) for layer, kind in layers if kind != "linear_attention"
        ),
        kept=tuple(_kept_by_a_layer(layer, kind) for layer, kind in layers),
        logits=_logits(text.vocab_size),
        tower=_tower(vision, text, family) if hasattr(vision, "hidden_size") else None,
        tower_trains=bool(set(trainable) - {"language", *pretrained.settings.freeze}),
        vllm_takes_features=isinstance(family, BuiltInFamily) and family.vllm_takes_features,
        adapter_engines=frozenset(
            engine
            for engine in ("transformers", "vllm", "server")
            if adapter and adapter.is_sent_unmerged(engine)
        ),
        teacher=taught,
        route_bytes=_route_bytes(model),
        attention=max((_attention(layer) for layer, _ in layers), key=Attention.values),
        can_slice=not obstacle(pretrained, longest or pretrained.positions)
        and (not taught or taught.can_slice),
        vllm_splits_clips=not whole_clips,
    )


def _route_bytes(model: Any) -> int:
    with contextlib.suppress(UserError):
        return Routing(model, "").token_bytes
    return 0


def _logits(vocabulary: int) -> dict[tuple[str, bool], Logits]:
    cases = {case: chunking(vocabulary, *case) for case in product(["cpu", "cuda"], [False, True])}
    return {case: Logits(each.chunk * each.kept, each.block) for case, each in cases.items()}


def _attention(text: Any) -> Attention:
    heads = text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    return Attention(heads, getattr(text, "num_key_value_heads", None) or heads, head_size)


def _cached_by_a_layer(text: Any) -> int:
    """Return the keys and values that an attention layer caches per token."""
    attention = _attention(text)
    return 2 * attention.key_heads * attention.head_size


def _kept_by_a_layer(text: Any, kind: str) -> int:
    """Estimate the values that a language layer keeps per token for backward."""
    experts = getattr(text, "num_experts_per_tok", None) or 0
    inner = experts * (getattr(text, "moe_intermediate_size", None) or 0) or getattr(
        text, "intermediate_size", 4 * text.hidden_size
    )
    inner = max(inner) if isinstance(inner, list | tuple) else inner  # by layer, as in Gemma 3n
    inner += getattr(text, "shared_expert_intermediate_size", 0)
    mixer = 3 * text.hidden_size
    if kind == "linear_attention" and hasattr(text, "linear_num_value_heads"):
        mixer = _kept_by_a_delta_rule(text)
    return mixer + (9 + 2 * experts) * text.hidden_size + 4 * inner


def _kept_by_a_delta_rule(text: Any) -> int:
    """Estimate the 16-bit values that a delta rule layer keeps per token for backward.

    Both formulas are within about a tenth of the tensors saved.
    """
    heads, key, value = (
        text.linear_num_value_heads,
        text.linear_key_head_dim,
        text.linear_value_head_dim,
    )
    convolved = 2 * text.linear_num_key_heads * key + heads * value
    if fast_kernels_installed():
        return text.hidden_size + convolved + heads * (2 * key + 10 * value + 64)
    per_head = 18 * key + 15 * value + 640 + key * value // 32
    return text.hidden_size + 2 * convolved + heads * per_head


def _tower(vision: Any, text: Any, family: Family) -> Tower:
    patches_per_value, layers, kept = image_batches.activation_shape(vision, 1)
    levels = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
    joins = isinstance(family, BuiltInFamily) and family.batch_axes
    return Tower(
        layers=layers,
        hidden_size=image_batches.tower_width(vision),
        patch_values=1 / patches_per_value,
        kept=kept,
        most_kept_bytes=vision_pass.KEPT_BYTES,
        kept_fraction=vision_pass.KEPT_FRACTION,
        most_recomputed_bytes=vision_pass.RECOMPUTED_BYTES,
        batch_patches=image_batches.BATCH_PATCHES if joins else 0,
        layer_bytes=image_batches.LAYER_BYTES,
        feature_values=levels * text.hidden_size,
    )
