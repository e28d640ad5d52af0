"""Edits to the rows of Q, K and V that break careless attention kernels."""

import torch


def zero_blocks(q, k, v):
    q[256:512] = k[128:256] = v[128:384] = 0


def an_element_of_500(q, k, v):
    q[3, 5] = k[200, 130] = v[300, 7] = 500


def small_values(q, k, v):
    v /= 1000


def offset_keys(q, k, v):
    k += 20 * torch.randn(k.shape[1], generator=torch.Generator().manual_seed(0)).to(k)


def values_of_one_sign(q, k, v):
    v += 4


def outlier_channels(q, k, v):
    q[:, 5::64] *= 8
    k[:, 5::64] *= 8


def a_sink(q, k, v):
    q[:, 42::128] += 9
    k[0, 42::128] += 12


def values_of_many_sizes(q, k, v):
    v[128:256] *= 40
    v[384:512] /= 40


CHANGES = (
    zero_blocks,
    an_element_of_500,
    small_values,
    offset_keys,
    outlier_channels,
    a_sink,
    values_of_many_sizes,
)
