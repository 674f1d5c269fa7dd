"""One module per command. Its docstring is its help, and it has `add_arguments(parser)` and `run(args) -> status`.

A command imports torch only inside `run`, after the config has been checked.
"""

from mimotrain.pretrain.commands import evaluate, export, generate, inspect, plan, report, train

COMMANDS = {
    "train": train,
    "plan": plan,
    "inspect": inspect,
    "eval": evaluate,
    "generate": generate,
    "export": export,
    "report": report,
}
