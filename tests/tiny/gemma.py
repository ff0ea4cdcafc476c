"""Gemma 3 and Gemma 4."""

import transformers as hf

from tests.tiny.parts import (
    SPREAD,
    VOCABULARY,
    WINDOW,
    byte_tokenizer,
    language,
    real_template,
    square,
    vision,
)


def gemma3():
    """4 tokens an image. Both the template and the tokenizer add BOS, and two tokens end a turn."""
    tokenizer = byte_tokenizer(
        "<start_of_turn>",
        "<end_of_turn>",
        adds_bos=True,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    # Runs of newlines are single tokens, and vLLM 0.32 looks these four up by name.
    tokenizer.add_tokens(["\n" * length for length in range(1, 5)])
    config = hf.Gemma3Config(
        text_config=language(
            tokenizer,
            head_dim=32,
            query_pre_attn_scalar=32,
            sliding_window=WINDOW,
            layer_types=["sliding_attention", "full_attention"],
        ),
        vision_config=vision(vision_use_head=False),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        eos_token_id=tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>"]),
        initializer_range=SPREAD,
    )
    return config, hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size=square()),
        tokenizer,
        image_seq_length=4,
        chat_template=real_template("gemma3"),
    )


def gemma4():
    """Like the small ones: images attend one way, each layer has embeddings of its own, and the
    last two layers reuse the keys of the first two. An image is up to 70 tokens."""
    tokenizer = byte_tokenizer(
        *("<|turn>", "<turn|>", "<|video|>"),
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        audio_token="<|audio|>",
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 3}
    tower = vision(**patches, num_key_value_heads=2, head_dim=32, position_embedding_size=256)
    del tower["image_size"]
    config = hf.Gemma4Config(
        text_config=language(
            tokenizer,
            num_hidden_layers=4,
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
            head_dim=32,
            global_head_dim=64,
            sliding_window=WINDOW,
            vocab_size_per_layer_input=VOCABULARY,
            hidden_size_per_layer_input=16,
            final_logit_softcapping=30.0,
        ),
        vision_config=tower,
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        image_token_id=tokenizer.image_token_id,
        audio_token_id=tokenizer.audio_token_id,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        eos_token_id=tokenizer.convert_tokens_to_ids(["<eos>", "<turn|>"]),
        initializer_range=SPREAD,
    )
    return config, hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(**patches, max_soft_tokens=70),
        tokenizer,
        hf.Gemma4VideoProcessor(**patches),
        image_seq_length=70,
        chat_template=real_template("gemma4"),
    )
