"""Answer a prompt with a run's newest checkpoint, greedily."""

import argparse

from mimotrain.pretrain.commands.arguments import add_overrides, positive
from mimotrain.pretrain.commands.libraries import loading_libraries
from mimotrain.pretrain.commands.runs import add_run_argument, open_checkpoint
from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    add_overrides(parser)
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="may hold <image>, <video> and <audio> markers")
    parser.add_argument("--image", metavar="FILE", action="append", default=[], help="may be repeated")
    parser.add_argument("--video", metavar="FILE", action="append", default=[], help="may be repeated")
    parser.add_argument("--audio", metavar="FILE", action="append", default=[], help="may be repeated")
    parser.add_argument("--max-new-tokens", metavar="N", type=positive, default=128, help="default: 128")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="answer the prompt as a user's turn, or continue it as plain text (default: as the run's data was)",
    )


def run(args: argparse.Namespace) -> int:
    media = args.image, args.audio, args.video
    if args.chat is False and any(media):
        raise ConfigError("--no-chat cannot take --image, --video or --audio, which go in a user's turn.")
    data_keys = "seq_length|max_(image|video)_pixels|max_audio_seconds|chat_template_kwargs|trust_special_tokens"
    checkpoint, config = open_checkpoint(args, rf"data\.({data_keys})|precision")
    with loading_libraries():
        from mimotrain.pretrain.inference.generate import generate

    chat = any(media) or (checkpoint.manifest.conversations if args.chat is None else args.chat)
    text = generate(checkpoint, config, args.prompt, *media, args.max_new_tokens, chat)
    print("\n".join(map(printable, text.split("\n"))))
    return 0
