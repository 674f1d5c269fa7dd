"""One module per command. Its docstring is its help, and it has `add_arguments(parser)` and `run(args) -> status`.

A command imports torch only inside `run`, after the config has been checked.
"""

from mimotrain.pretrain.commands import train

COMMANDS = {"train": train}
