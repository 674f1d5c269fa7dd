"""`python -m mimotrain.pretrain`, which is what torchrun starts."""

import os
import sys

from mimotrain.pretrain.cli import main
from mimotrain.pretrain.watchdog import follow_launcher, leave

# Loader workers that are spawned import this module again.
if __name__ == "__main__":
    follow_launcher()
    status = main()
    if status and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # An orderly exit would wait for ranks that are waiting for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    leave()
    sys.exit(status)
