"""Lets the ranks of a restarted job find each other.

torchrun keeps one store across restarts, where a rank could read the address of a peer from an earlier attempt. Its
restart count cannot tell attempts apart, because machines count differently.
"""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Returns a part of `store` that only the ranks of this attempt use. Every rank must call this."""
    if rank:
        token = uuid.uuid4().hex
        store.set(f"asking/{rank}", token)
        attempt = store.get(f"answer/{token}").decode()
        store.set(f"{attempt}/joined/{rank}", "")
    else:
        attempt, missing = uuid.uuid4().hex, list(range(1, size))
        deadline = time.monotonic() + timeout.total_seconds()
        while missing := [other for other in missing if not store.check([f"{attempt}/joined/{other}"])]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"ranks {missing} did not join the job")
            for other in missing:  # An answer to an old token reaches nobody.
                store.set(f"answer/{store.get(f'asking/{other}').decode()}", attempt)
            time.sleep(0.05)
    return dist.PrefixStore(attempt, store)
