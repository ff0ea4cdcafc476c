"""Mistral 3."""

import transformers as hf

from tests.tiny.parts import LLAMA, SPREAD, byte_tokenizer, language, vision

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role != 'assistant' %}[INST]{% endif %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}[IMG]{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% else %}[/INST]{% endif %}"
    "{% endfor %}"
)


def mistral3():
    """An image is up to 4 x 4 tokens, and one after each line. A row's are padded together."""
    tokenizer = byte_tokenizer(
        *("[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        adds_bos=True,
        **LLAMA,
        pad_token="<pad>",
    )
    config = hf.Mistral3Config(
        text_config=hf.MistralConfig(**language(tokenizer, sliding_window=None)),
        vision_config=hf.PixtralVisionConfig(**vision(image_size=64)),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        initializer_range=SPREAD,
    )
    return config, hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8),
        tokenizer,
        patch_size=8,
        spatial_merge_size=2,
        chat_template=TEMPLATE,
    )
