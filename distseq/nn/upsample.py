"""Several output steps for each step."""

from typing import Any

from distseq.nn.fusion import rowwise
from distseq.nn.layer import SequenceLayer, check_positive
from distseq.ragged import Layout, Ragged


@rowwise
class Upsample(SequenceLayer):
    """Makes rows `factor` times as long, as CTC needs where a target can be longer than its input.

    Each step is repeated; with `split`, its features are dealt into `factor` steps instead.
    """

    def __init__(self, factor: int, split: bool = False) -> None:
        super().__init__()
        check_positive(factor=factor)
        self.factor, self.split = factor, split

    def length(self, steps: Any) -> Any:
        return steps * self.factor

    def along(self, x: Ragged) -> Ragged:
        values, layout = x.flat, x.layouts[-1]
        if not self.split:
            parts = values.unsqueeze(1).expand(-1, self.factor, *values.shape[1:])
        elif values.dim() > 1 and values.size(1) % self.factor == 0:
            parts = values.unflatten(1, (self.factor, values.size(1) // self.factor))
        else:
            raise ValueError(f"the features of shape {x.shape} do not split into {self.factor} equal parts")
        longer = Layout(self.length(layout.lengths), self.length(layout.steps))
        return x.with_innermost(Ragged(parts.flatten(0, 1), longer))

    def extra_repr(self) -> str:
        return f"{self.factor}, split={self.split}"
