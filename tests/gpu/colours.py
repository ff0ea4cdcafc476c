"""A task that a random model learns in a few steps, and only from the image.

Every prompt is the same. Each image is a noisy patch of one of four colours, and each colour owns a
quarter of the tokens. So a policy that cannot see scores `BLIND`, whatever it replies.
"""

import json

import numpy as np
from PIL import Image

COLOURS = [(220, 40, 40), (40, 200, 60), (50, 70, 220), (230, 210, 50)]
BLIND = 1 / len(COLOURS)


def write_rows(file, count, random):
    """The colours take turns. No two images are alike."""
    with file.open("w") as rows:
        for index in range(count):
            colour, image = index % len(COLOURS), f"{file.stem}-{index}.png"
            pixels = random.normal(COLOURS[colour], 25, (*random.choice([56, 84], 2), 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file.with_name(image))
            print(json.dumps({"prompt": "Colour?", "images": [image], "answer": colour}), file=rows)
    return str(file)


def reward(sample):
    """The fraction of the reply's tokens that belong to the image's colour."""
    return float(np.mean(np.array(sample.ids) % len(COLOURS) == int(sample.answer)))
