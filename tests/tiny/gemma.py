"""Gemma 3."""

import transformers as hf

from tests.tiny.parts import SPREAD, WINDOW, byte_tokenizer, language, real_template, square, vision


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
