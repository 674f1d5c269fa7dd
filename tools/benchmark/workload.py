"""Random models of real shapes, and data for them, written once for both trainers."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from mimotrain.data_collate import sample_ids

VOCABULARY, EOS, PAD, IMAGE, USER, ASSISTANT, FIRST_WORD = 49_152, 0, 1, 2, 3, 4, 5
IMAGE_TOKENS, MEAN_TEXT, SIGMA = 196, 150, 0.8
LR, LORA_RANK = 1e-4, 16
SHORT_TASKS = ("lora", "second_tier", "distill")
"""They train the text model on the same short conversations."""
_SPECIAL = ["<eos>", "<pad>", "<image>", "<|user|>", "<|assistant|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.role == 'assistant' %}<eos>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def text_lengths(count: int, mean: int = MEAN_TEXT) -> np.ndarray:
    """Returns log-normal lengths, taken at even quantiles so that a small set has the right mean and tail."""
    normal = torch.special.ndtri((torch.arange(count) + 0.5) / count).numpy()
    lengths = np.exp(SIGMA * normal)
    return np.random.default_rng(0).permutation(mean * lengths / lengths.mean()).round().astype(int)


@dataclass(frozen=True)
class Workload:
    """The sizes of a benchmark, and the folder that holds its models and data."""

    folder: Path
    sixths: int
    """Of the models' layers: 6 is SmolLM2-135M's 30 and SigLIP-base's 12."""
    batch: int
    steps: int
    """The timed ones, which follow those of the warm-up."""
    window: int
    """Length of the dense text samples."""
    threads: int
    warm_up: int = 1
    """Steps before the timing starts."""
    tiny: bool = False
    """Makes the models too small to measure anything, for checking the tools."""
    overrides: tuple[str, ...] = ()
    """Changes to mimotrain's config, as KEY=VALUE."""
    grids: tuple[tuple[int, int], ...] = ((1, 1), (1, 2), (1, 1), (1, 1))
    """The rows and columns of SmolVLM's tiles in each image, in turn. Several tiles bring a view of the whole too."""

    @classmethod
    def standard(cls, folder: Path, tiny: bool = False) -> Self:
        """Returns the documented workload for this machine's device."""
        if tiny:
            return cls(folder, sixths=1, batch=4, steps=1, window=64, threads=1, tiny=True)
        threads = torch.get_num_threads()
        if torch.cuda.is_available():
            # A GPU's allocator and the loader's workers need more than one step to settle.
            grids = (1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (3, 3), (4, 3), (4, 4)
            return cls(folder, sixths=6, batch=32, steps=20, window=512, threads=threads, warm_up=3, grids=grids)
        return cls(folder, sixths=6, batch=4, steps=2, window=512, threads=threads)

    def of_task(self, task: str) -> Self:
        """Returns the sizes for one task. Those on short conversations have more of them in a step."""
        return replace(self, batch=self.batch * (4 if task in SHORT_TASKS else 2 if task == "dpo" else 1))

    @property
    def samples(self) -> int:
        return self.batch * self.steps

    def order(self) -> list[int]:
        """Returns the sample ids of all steps, which are one epoch, in the order in which mimotrain takes them."""
        count = self.batch * (self.warm_up + self.steps)
        return sample_ids(0, count, 0, count)

    def text_lengths(self, mean: int = MEAN_TEXT) -> list[tuple[int, int]]:
        """Returns each sample's id and the length of its text, in the order of training."""
        # The timed samples get the whole distribution, whichever the warm-up takes.
        lengths = [*text_lengths(self.batch * self.warm_up, mean), *text_lengths(self.samples, mean)]
        return list(zip(self.order(), lengths, strict=True))

    def text_config(self, vocabulary: int, tied: bool) -> Any:
        """Returns transformers' config of a language model of SmolLM2-135M's shape."""
        return transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=72 if self.tiny else 576,
            intermediate_size=128 if self.tiny else 1536,
            num_hidden_layers=2 if self.tiny else 5 * self.sixths,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=tied,
            use_cache=False,
        )

    def write(self) -> None:
        """Writes the models, the tokenizer and the data into the folder. SmolVLM's and LoRA's are written apart."""
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        text = self.text_config(VOCABULARY, tied=True)
        # The last layer gives the features and there is no pooling head, so the Trainer wastes nothing on the tower.
        narrow = {"hidden_size": 96, "intermediate_size": 128} if self.tiny else {}
        vision = transformers.SiglipVisionConfig(num_hidden_layers=2 * self.sixths, vision_use_head=False, **narrow)
        llava = transformers.LlavaConfig(
            vision_config=vision,
            text_config=text,
            image_token_index=IMAGE,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
            tie_word_embeddings=True,
        )
        transformers.LlavaForConditionalGeneration(llava).save_pretrained(self.folder / "multimodal")
        transformers.SiglipImageProcessorPil().save_pretrained(self.folder / "multimodal")
        transformers.LlamaForCausalLM(text).save_pretrained(self.folder / "text")
        for name in ("multimodal", "text"):
            word_tokenizer().save_pretrained(self.folder / name)
        self._write_data(np.random.default_rng(0))

    def _write_data(self, rng: np.random.Generator) -> None:
        records, rows = [], []
        for number, length in sorted(self.text_lengths()):
            image = f"{number}.jpg"
            record, question, answer = conversation(rng, image, length)
            Image.fromarray(rng.integers(0, 256, (30, 40, 3), np.uint8)).resize((400, 300)).save(self.folder / image)
            records.append(record)
            prompt = [USER, *[IMAGE] * IMAGE_TOKENS, *question, ASSISTANT]
            rows.append({"image": image, "tokens": [*prompt, *answer, EOS], "first_target": len(prompt)})
        stream = [*_words(rng, len(rows) * self.window), EOS]
        windows = [{"tokens": stream[at : at + self.window + 1]} for at in range(0, len(stream) - 1, self.window)]
        (self.folder / "train.json").write_text(json.dumps(records))
        (self.folder / "train.txt").write_text(_spelt(stream[:-1]))
        (self.folder / "tokens.json").write_text(json.dumps({"multimodal": rows, "text": windows}))


def conversation(
    rng: np.random.Generator, image: str | None, length: int
) -> tuple[dict[str, Any], list[int], list[int]]:
    """Returns a record with `length` tokens of text, and the tokens of its question and its answer."""
    question, answer = _words(rng, length - length // 2 - 2), _words(rng, length // 2 - 1)
    marker, media = ("<image> ", {"image": image}) if image else ("", {})
    turns = [{"from": "human", "value": marker + _spelt(question)}, {"from": "gpt", "value": _spelt(answer)}]
    return {**media, "conversations": turns}, question, answer


def _words(rng: np.random.Generator, count: int) -> list[int]:
    return rng.integers(FIRST_WORD, VOCABULARY, count).tolist()


def _spelt(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def word_tokenizer() -> transformers.PreTrainedTokenizerFast:
    """Returns a tokenizer in which the word `w7` is token 7."""
    vocabulary = [*_SPECIAL, *(f"w{token}" for token in range(FIRST_WORD, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(vocabulary)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", chat_template=_TEMPLATE
    )
