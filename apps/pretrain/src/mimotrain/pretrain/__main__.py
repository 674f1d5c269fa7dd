"""`python -m mimotrain.pretrain`, which is what torchrun starts."""

from mimotrain.pgroups import run_as_rank
from mimotrain.pretrain.cli import main

# Loader workers that are spawned import this module again.
if __name__ == "__main__":
    run_as_rank(main)
