"""Everything that the loop works with."""

from collections import deque
from dataclasses import dataclass, field

from mimotrain.pretrain.checkpoints.origin import Origin
from mimotrain.pretrain.config import Plan
from mimotrain.pretrain.feed import Feed
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.pretrain.session import Session


@dataclass
class Run(Session):
    origin: Origin
    plan: Plan
    train: Feed
    valid: Feed | None
    optimizer: Optimizer
    recent_losses: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    """What a spike is measured against."""
    bad_steps_in_a_row: int = 0
