"""However the ranks cut a quantised matrix, their packed parts multiply as the whole does."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vl_engine.layers.parallel import TensorParallelRank
from vl_engine.layers.quantization.shards import Projection, arranged, cut_groups
from vl_kernels import WeightFormat


@settings(max_examples=150)
@given(
    size=st.sampled_from([None, 16, 32, 48, 64, 128]),
    inputs=st.integers(1, 40).map(lambda count: 8 * count),
    ranks=st.integers(1, 4),
    scattered=st.booleans(),
)
def test_the_shards_are_the_matrix_in_whole_groups_and_within_their_planned_size(size, inputs, ranks, scattered):
    stored, random = WeightFormat("int4", size), np.random.default_rng(0)
    group_of = np.arange(inputs) // (size or inputs)
    index = random.permutation(group_of) if scattered and size else None
    group_of = group_of if index is None else index
    codes, zeros = (torch.tensor(random.integers(16, size=(3, n))).byte() for n in (inputs, stored.groups(inputs)))
    scales = torch.tensor(random.random(zeros.shape)).float()
    whole = (codes.float() - zeros[:, group_of]) * scales[:, group_of]
    for rank in range(ranks):
        own = TensorParallelRank(rank, ranks).share(inputs)
        projection = Projection("layer", 3, inputs, 1, (own,))
        shard = cut_groups(stored, projection, codes[:, own.start : own.stop], scales, zeros, index)
        planned_format, planned_columns = arranged(stored, projection, index is not None)
        assert torch.equal(shard.dequantized(), whole[:, own.start : own.stop])
        assert shard.matrix.format == planned_format and (planned_format.group_size or 0) % 32 == 0
        assert shard.matrix.codes.shape[1] <= planned_columns
