"""`python -m mimotrain.pretrain`, which is what torchrun starts."""

import sys

from mimotrain.pretrain.cli import main

# Loader workers that are spawned import this module again.
if __name__ == "__main__":
    sys.exit(main())
