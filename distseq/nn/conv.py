"""Convolution along each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from distseq.nn.fusion import rowwise
from distseq.nn.layer import SequenceLayer, check_features, check_positive, with_history
from distseq.ragged import Layout, Ragged


@rowwise
class Conv1d(SequenceLayer):
    """torch.nn.Conv1d on [rows, steps, channels], with the same `state_dict` and zeros beyond each row's ends.

    A row of n steps gives ceil(n / stride). The kernel is centred on its step, or ends there if `causal`;
    inside `carried`, a causal layer sees the end of the pass before.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = True,
        causal: bool = False,
    ) -> None:
        super().__init__()
        check_positive(in_channels=in_channels, out_channels=out_channels, kernel_size=kernel_size)
        check_positive(stride=stride, dilation=dilation)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel_size
        self.stride, self.dilation, self.causal = stride, dilation, causal
        self.weight = Parameter(torch.empty(out_channels, in_channels, kernel_size))
        self.bias = None if bias is False or bias is None else Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.in_channels * self.kernel_size) ** -0.5
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def length(self, steps: Any) -> Any:
        return (steps + self.stride - 1) // self.stride

    def along(self, x: Ragged) -> Ragged:
        check_features(self, x, self.in_channels)
        reach = self.dilation * (self.kernel_size - 1)
        rows, own = with_history(self, x.innermost, reach if self.causal else 0)
        if own is not None and self.stride > 1:
            raise ValueError(f"a causal Conv1d can carry state only with stride 1, got {self.stride}")
        key = ("taps", self.kernel_size, self.stride, self.dilation, self.causal, x.device)
        layout, taps = rows.layout.cached(key, lambda: self._taps(rows.layout, reach, x.device))
        with_zeros = F.pad(rows.values, (0, 0, 1, 0))
        windows = F.embedding(taps if own is None else taps[own], with_zeros).flatten(1)
        output = F.linear(windows, self.weight.transpose(1, 2).flatten(1), self.bias)
        return x.with_innermost(Ragged(output, layout)) if self.stride > 1 else x.with_flat(output)

    def _taps(self, layout: Layout, reach: int, device: torch.device) -> tuple[Any, Tensor]:
        """The output's layout if new, and [steps, kernel_size]: 1 + the step under each tap, or 0 outside the row."""
        strided = Layout.of(self.length(layout.lengths)) if self.stride > 1 else None
        source, target = layout.on(device), (strided or layout).on(device)
        shifts = torch.arange(self.kernel_size, device=device) * self.dilation - (reach if self.causal else reach // 2)
        places, rows = target.positions[:, None] * self.stride + shifts, target.row_ids[:, None]
        is_inside = (places >= 0) & (places < source.lengths[rows])
        return strided, (1 + source.offsets[rows] + places) * is_inside

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, "
            f"stride={self.stride}, dilation={self.dilation}, causal={self.causal}"
        )
