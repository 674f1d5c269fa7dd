"""What the fork server of `run_ranks` imports."""

import importlib

from .quiet import silence_import_warnings

silence_import_warnings()
importlib.import_module("mimotrain.pgroups.world")
