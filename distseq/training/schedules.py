"""Learning-rate schedules that know the length of the run."""

from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler


@dataclass(frozen=True)
class Horizon:
    epochs: int
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


def linear_decay(optimizer: Optimizer, horizon: Horizon, *, warmup: float = 0.02, decay: float = 0.6) -> LRScheduler:
    """Rises over the first `warmup` share of the run, holds, and falls to zero over the last `decay` share."""
    rising, falling = max(warmup * horizon.steps, 1), max(decay * horizon.steps, 1)
    return LambdaLR(optimizer, lambda step: min((step + 1) / rising, 1.0, (horizon.steps - step) / falling))
