from itertools import accumulate

import pytest
import torch

from vl_kernels import Segments

WINDOWS = (64, 64, 48, 48, 4, 64, 12)
IMAGES = (132, 4, 256, 68)


def expected(qkv, lengths):
    rows = []
    for q, k, v in (segment.permute(1, 2, 0, 3) for segment in qkv.double().split(lengths)):
        rows.append(((q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=-1) @ v).transpose(0, 1).flatten(1))
    return torch.cat(rows)


def check(target, qkv, lengths):
    segments = Segments(torch.tensor([0, *accumulate(lengths)], device=target.device), lengths)
    target.assert_close(target.kernels.vision_attention(qkv, segments), expected(qkv, lengths))


@pytest.mark.parametrize("lengths", [WINDOWS, IMAGES], ids=["windows", "images"])
@pytest.mark.parametrize("heads, head_dim", [(2, 80), (1, 16), (3, 20), (1, 32), (1, 72)])
def test_patches_attend_within_their_segment(target, lengths, heads, head_dim):
    check(target, target.random(sum(lengths), 3, heads, head_dim), lengths)


@pytest.mark.parametrize("lengths, bound", [((48, 0, 64, 4, 0, 0), 64), ((0, 132, 8, 0), 256), ((12, 0), 256)])
def test_segments_padded_for_a_graph_give_the_same_rows(target, lengths, bound):
    real = sum(lengths)
    qkv = target.random(real + 150, 3, 1, 80)
    qkv[real:] = torch.nan
    starts = torch.tensor([0, *accumulate(lengths)], device=target.device)
    out = target.kernels.vision_attention(qkv, Segments(starts, (bound,) * len(lengths), padded=True))
    assert len(out) == len(qkv)
    target.assert_close(out[:real], expected(qkv[:real], lengths))


@pytest.mark.parametrize("head_dim", [80, 72, 20])
def test_windows_are_rotated_before_they_attend(target, head_dim):
    lengths, angles = (64, 12), 10 * torch.randn(76, head_dim // 2, device=target.device)
    qkv, segments = (
        target.random(76, 3, 2, head_dim),
        Segments(torch.tensor([0, 64, 76], device=target.device), lengths),
    )
    turned = torch.complex(*qkv[:, :2].double().chunk(2, dim=-1)) * (1j * angles.double()).exp()[:, None, None]
    rotated = torch.cat([torch.cat([turned.real, turned.imag], dim=-1).to(qkv.dtype), qkv[:, 2:]], dim=1)
    out = target.kernels.rotary_attention(qkv, angles.cos(), angles.sin(), segments)
    target.assert_close(out, expected(rotated, lengths))


def test_an_image_of_many_tiles_with_sharp_scores(target):
    qkv = target.random(588, 3, 1, 80)
    qkv[:, 0] *= 3
    check(target, qkv, (588,))


def test_a_1080p_image_and_its_windows(gpu_target):
    check(gpu_target, gpu_target.random(10764 + 256, 3, 2, 80), (10764, 256))
    check(gpu_target, gpu_target.random(sum(WINDOWS) * 35, 3, 16, 80), WINDOWS * 35)
