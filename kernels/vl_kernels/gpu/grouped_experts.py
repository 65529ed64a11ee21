"""Dense experts through torch's `grouped_mm` where arithmetic bounds them, and through Triton otherwise.

Only in bfloat16 on Hopper and data-centre Blackwell does it keep the offsets on the device, as a graph needs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.experts import Routing
from vl_kernels.gpu.experts import FusedExperts
from vl_kernels.gpu.routing import sort_pairs, weighted_sum
from vl_kernels.shapes import GROUPED_MM_ROWS

_ALIGNMENT = 8  # values, which are the 16 bytes that it asks of every stride


class GroupedExperts(FusedExperts):
    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        gate_up, down, pairs = self.gate_up, self.down, routing.experts.numel()
        fits = all(each.format[0] == "dense" and each.inputs % _ALIGNMENT == 0 for each in (gate_up, down))
        if not fits or pairs < GROUPED_MM_ROWS * self.count:
            return super().__call__(x, routing)
        order, starts = sort_pairs(routing, self.count)
        ends = starts[1:].clone()
        # The rows past the last end are left unwritten, and go to a spare row of the results.
        order = torch.where(torch.arange(pairs, device=x.device) < ends[-1], order, pairs).long()
        rows = x.index_select(0, (order // routing.experts.shape[1]).clamp_(max=len(x) - 1))
        rows = F.grouped_mm(rows, gate_up.codes.mT, offs=ends)
        rows = F.silu(rows[:, ::2]).mul_(rows[:, 1::2])
        rows = F.grouped_mm(rows, down.codes.mT, offs=ends)
        return weighted_sum(x.new_empty((pairs + 1, down.outputs)).index_copy_(0, order, rows), routing)
