"""An LSTM that forgets at the start of an episode."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn


class ResettingLSTM(nn.Module):
    """Its state is one tensor, [B, 2, size]: the output and the cell."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, size)

    def forward(
        self, inputs: Tensor, state: Tensor, first: Tensor, starts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Unroll over [T, B, ...], clearing the state where `first` is set.

        `first` is read at row 0 and at the rows in `starts` only, so that the rows between run
        as one fused kernel.
        """
        cuts = [0, *(row for row in starts if 0 < row < len(inputs)), len(inputs)]
        outputs = []
        for begin, end in pairwise(cuts):
            hidden, cell = state.masked_fill(first[begin, :, None, None], 0).unbind(1)
            if end - begin == 1:
                # oneDNN repacks the weights on every call, which one step does not repay.
                hidden, cell = torch.lstm_cell(inputs[begin], (hidden, cell), *self._weights())
                output = hidden[None]
            else:
                output, hidden, cell = self._fused(inputs[begin:end], hidden, cell)
            outputs.append(output)
            state = torch.stack([hidden, cell], dim=1)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs), state

    def _fused(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if inputs.is_cpu and torch.is_autocast_enabled("cpu") and not _has_bfloat16_kernel():
            with torch.autocast("cpu", enabled=False):
                return self._fused(inputs.float(), hidden.float(), cell.float())
        pair = hidden[None].contiguous(), cell[None].contiguous()
        output, ((hidden,), (cell,)) = self.lstm(inputs, pair)
        return output, hidden, cell

    def _weights(self) -> list[Tensor]:
        return list(self.lstm.parameters())


@cache
def _has_bfloat16_kernel() -> bool:
    """Autocast asks oneDNN for one even on a CPU that cannot run it."""
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
