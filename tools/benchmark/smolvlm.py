"""A random model of SmolVLM-256M's shape, and conversations about images of mixed sizes."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from .workload import ASSISTANT, EOS, IMAGE, VOCABULARY, Workload, conversation, word_tokenizer

_POOL, _PATCH = 4, 16
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_OWN_TOKENS = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILE_TOKENS]


def write(workload: Workload) -> None:
    """Writes the model, its processor and the data into the workload's folder."""
    torch.manual_seed(0)
    folder, side, tokenizer = workload.folder, 128 if workload.tiny else 512, word_tokenizer()
    tokenizer.add_tokens(_OWN_TOKENS, special_tokens=True)
    width = {"hidden_size": 96, "intermediate_size": 128} if workload.tiny else {"hidden_size": 768}
    vision = {"intermediate_size": 3072, "num_attention_heads": 12, "image_size": side, "patch_size": _PATCH} | width
    config = transformers.Idefics3Config(
        vision_config=vision | {"num_hidden_layers": 2 * workload.sixths},
        text_config=workload.text_config(VOCABULARY + 128, tied=False),
        scale_factor=_POOL,
        image_token_id=IMAGE,
        pad_token_id=None,
        use_cache=False,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder / "smolvlm")
    # By default it would enlarge every image to the same longer side, and their sizes would hardly be mixed.
    images = transformers.Idefics3ImageProcessor(do_resize=False, max_image_size={"longest_edge": side})
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=(side // _PATCH // _POOL) ** 2, chat_template=tokenizer.chat_template
    )
    processor.save_pretrained(folder / "smolvlm")

    rng, records, rows = np.random.default_rng(0), {}, {}
    for place, (number, length) in enumerate(workload.text_lengths()):
        name, (down, across) = f"tiled-{number}.jpg", workload.grids[place % len(workload.grids)]
        picture = Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8))
        picture = picture.resize((across * side * 9 // 10, down * side * 9 // 10))
        picture.save(folder / name)
        records[number], _, answer = conversation(rng, name, length)
        question = "<|user|>" + records[number]["conversations"][0]["value"]
        prompt = [*processor(text=question, images=[picture])["input_ids"][0], ASSISTANT]
        rows[number] = {"image": name, "tokens": [*map(int, prompt), *answer, EOS], "first_target": len(prompt)}
    (folder / "smolvlm.json").write_text(json.dumps([records[number] for number in sorted(records)]))
    tokens = json.loads((folder / "tokens.json").read_text())
    (folder / "tokens.json").write_text(json.dumps(tokens | {"smolvlm": [rows[number] for number in sorted(rows)]}))
