"""GLM-4.1V."""

import transformers as hf

from tests.tiny.parts import SPREAD, WIDTH, byte_tokenizer, language

MARKERS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
TEMPLATE = (
    "[gMASK]<sop>{% for message in messages %}<|{{ message.role }}|>{{ '\\n' }}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "<|begin_of_image|><|image|><|end_of_image|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
)


def glm4v():
    """An image is 4 to 36 tokens by its area. A reply ends with the next turn's `<|user|>`."""
    tokenizer = byte_tokenizer(
        *("[gMASK]", "<sop>", "<|system|>", "<|assistant|>", *MARKERS.values()),
        eos_token="<|user|>",
        pad_token="<|endoftext|>",
    )
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [2, 3, 3]}
    config = hf.Glm4vConfig(
        text_config=language(
            tokenizer,
            rope_parameters=rope | {"partial_rotary_factor": 0.5},
            attention_bias=True,  # unknown to Transformers 5.19, but vLLM 0.32 reads it
        ),
        vision_config={
            "depth": 2,
            "hidden_size": WIDTH,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "image_size": 112,
            "initializer_range": SPREAD,
        },
        **{field: tokenizer.convert_tokens_to_ids(token) for field, token in MARKERS.items()},
    )
    pixels = 2 * 28**2  # of one token, over the two frames that an image counts as
    size = {"shortest_edge": 4 * pixels, "longest_edge": 36 * pixels}
    return config, hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(size=size),
        tokenizer,
        hf.Glm4vVideoProcessor(size=size),
        chat_template=TEMPLATE,
    )
