"""The ViT's attention: one batched call for each run of segments of equal length."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.batch import Segments
from vl_kernels.reference.rotary import vision_rope


def vision_attention(qkv: Tensor, segments: Segments) -> Tensor:
    patches, _, heads, head_dim = qkv.shape
    lengths = segments.starts.diff().tolist() if segments.padded else segments.lengths
    outputs = []
    start = 0
    for length, run in groupby(filter(None, lengths)):
        end = start + length * len(list(run))
        q, k, v = qkv[start:end].unflatten(0, (-1, length)).permute(2, 0, 3, 1, 4)
        outputs.append(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(end - start, -1))
        start = end
    if start < patches:
        outputs.append(qkv.new_zeros((patches - start, heads * head_dim)))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def rotary_windows(qkv: Tensor, segments: Segments, cos: Tensor, sin: Tensor) -> Tensor:
    vision_rope(qkv, cos, sin)
    return vision_attention(qkv, segments)
