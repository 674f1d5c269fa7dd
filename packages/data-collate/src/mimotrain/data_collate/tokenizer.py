"""The built-in byte tokenizer, and Hugging Face ones."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from .settings import DataError

_BYTES_TEMPLATE = (
    "{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | upper + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '\\n') }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:\\n' }}{% endif %}"
)


def load_tokenizer(name: str) -> PreTrainedTokenizerFast:
    """Return the built-in tokenizer for "bytes", or else the one with that Hugging Face name or in that folder."""
    if name == "bytes":
        return _byte_tokenizer()
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise DataError(
            f"tokenizer {name!r} cannot be loaded: {cause}\nGive 'bytes', a Hugging Face name or a folder."
        ) from error
    if not tokenizer.is_fast:
        raise DataError(f"tokenizer {name!r} has no fast form (tokenizer.json), which is needed to find the answers.")
    # Kept on the tokenizer, so that an exported model is prompted the way it was trained.
    tokenizer.chat_template = chat_template(tokenizer)
    return tokenizer


def chat_template(tokenizer: PreTrainedTokenizerFast) -> str:
    """Return the tokenizer's template, or a plain one for a base model that has none."""
    if tokenizer.chat_template:
        return tokenizer.get_chat_template()
    return ("{{ bos_token }}" if adds_bos(tokenizer) else "") + _PLAIN_TEMPLATE


def adds_bos(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Tell whether the model expects BOS before a text. Many tokenizers have one and never add it."""
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    # ByteLevel spells a printable byte as itself, and the others, in order, as the characters from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(character for character in alphabet if ord(character) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocab, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|eos|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<image>", "<audio>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|eos|>",
        pad_token="<|pad|>",
        extra_special_tokens={"image_token": "<image>", "audio_token": "<audio>"},
        chat_template=_BYTES_TEMPLATE,
    )
