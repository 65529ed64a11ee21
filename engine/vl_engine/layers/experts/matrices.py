"""Reads a rank's experts into the form that the kernels take."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vl_engine.errors import StartupError
from vl_engine.layers.experts.storage import StoredExperts
from vl_engine.layers.quantization.method import ReadTensor
from vl_engine.layers.quantization.shards import MatrixShard, Projection
from vl_kernels import QuantizedMatrix
from vl_kernels.experts import Expert, Matrix, select_outputs, shape_of


class ExpertReader:
    """Yields the experts one at a time, and keeps what it learns about the order of their inputs.

    A quantised matrix may want its inputs in an order of its own. For the down matrix, the outputs of the other two are
    put in that order here. For those two, the layer gathers the tokens' values by `input_orders`.
    """

    def __init__(self, stored: StoredExperts, read: ReadTensor, dtype: torch.dtype) -> None:
        self._stored, self._read, self._dtype = stored, read, dtype
        self._orders: list[Tensor | None] = []

    def input_orders(self) -> Tensor | None:
        """[experts, columns], once all are read. An expert that calibration never reached has its inputs in order."""
        some = next((each for each in self._orders if each is not None), None)
        if some is None:
            return None
        in_order = torch.arange(len(some), device=some.device)
        return torch.stack([in_order if each is None else each for each in self._orders])

    def __iter__(self) -> Iterator[Expert]:
        stored, first = self._stored, None
        for index, read in zip(stored.shard.held, stored.readers(self._read), strict=True):
            *halves, down = projections = stored.projections(index)
            for each in filter(stored.method.adds_bias, projections):  # AutoGPTQ stores zeros
                if read(f"{each.name}.bias").any():
                    raise StartupError(f"The tensor {each.name}.bias is not zero, and experts have no biases.")
            gate_up = self._gate_up(halves, read)
            expert = _in_the_order_of_down(gate_up, self._matrix(down, read))
            layout = [(getattr(each, "format", None), shape_of(each)) for each in (expert.gate_up, expert.down)]
            if layout != (first := first or layout):
                raise _unlike(f"{stored.shard.name}.{index}", f"expert {stored.shard.held.start}")
            yield expert

    def _matrix(self, projection: Projection, read: ReadTensor) -> Tensor | MatrixShard:
        method = self._stored.method
        return method.read_packed(projection, read) or method.read_dense(projection, read, self._dtype)

    def _gate_up(self, halves: list[Projection], read: ReadTensor) -> Matrix:
        parts = [self._matrix(each, read) for each in halves]
        if len(dense := [each for each in parts if isinstance(each, Tensor)]) == len(parts):
            return torch.cat(dense) if len(dense) > 1 else dense[0]
        packed = [each for each in parts if isinstance(each, MatrixShard)]
        if dense or not packed[0].stacks_with(packed[-1]):
            raise _unlike(halves[0].name, halves[-1].name)
        order, device = packed[0].order, packed[0].matrix.codes.device
        self._orders.append(None if order is None else torch.as_tensor(order, device=device))
        return QuantizedMatrix.stacked([each.matrix for each in packed])


def unquantized(stored: StoredExperts, read: ReadTensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """The two fused tensors that transformers 5 would save."""
    gate_ups, downs = [], []
    for index, own in zip(stored.shard.held, stored.readers(read), strict=True):
        *halves, down = (stored.method.read_dense(each, own, dtype) for each in stored.projections(index))
        gate_ups.append(torch.cat(halves))
        downs.append(down)
    name = stored.shard.name
    return {f"{name}.gate_up_proj": torch.stack(gate_ups), f"{name}.down_proj": torch.stack(downs)}


def _in_the_order_of_down(gate_up: Matrix, down: Tensor | MatrixShard) -> Expert:
    if isinstance(down, Tensor):
        return Expert(gate_up, down)
    if down.order is not None:
        order = torch.as_tensor(down.order, device=down.matrix.codes.device)
        gate_up = select_outputs(gate_up, torch.cat([order, order + down.inputs]))
    return Expert(gate_up, down.matrix)


def _unlike(one: str, other: str) -> StartupError:
    return StartupError(
        f"{one} is quantised in another way than {other}. vl-serve needs all of a layer's experts in one format, with "
        "the gate and the up matrix alike."
    )
