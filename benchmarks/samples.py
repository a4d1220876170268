"""Real inputs for the pretrained models: Python's documentation, and scikit-image's photographs."""

import importlib.util
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tensorflow as tf

_PHOTOS = "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"
_MEANS, _DEVIATIONS = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def drawn(case, seed):
    """32 paragraphs of 32 tokens, or 20 crops."""
    draw = np.random.default_rng(seed)
    return _crops(draw) if "pixel_values" in case.short else _paragraphs(case, draw)


def _paragraphs(case, draw):
    import transformers

    side = "right" if case.batch["attention_mask"][-1, 0] else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.repository, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    blocks = (block for _, text in sorted(topics.items()) for block in text.split("\n\n"))
    prose = [" ".join(block.split()) for block in blocks if len(block) > 120 and block[0].isalpha()]
    chosen = [prose[i] for i in draw.choice(len(prose), 32, replace=False)]
    encoded = tokenizer(chosen, max_length=32, padding="max_length", truncation=True)
    return {key: np.int32(encoded[key]) for key in case.short}


def _crops(draw):
    folder, crops = Path(importlib.util.find_spec("skimage").origin).with_name("data"), []
    for name in _PHOTOS * 4:
        photo = tf.io.decode_image((folder / name).read_bytes(), channels=3).numpy()
        side = int(min(photo.shape[:2]) * draw.uniform(0.6, 1))
        top, left = (draw.integers(size - side + 1) for size in photo.shape[:2])
        crops.append(tf.image.resize(photo[top : top + side, left : left + side], [224, 224]))
    scaled = (np.stack(crops) / 255 - _MEANS) / _DEVIATIONS
    return {"pixel_values": np.ascontiguousarray(scaled.transpose(0, 3, 1, 2))}
