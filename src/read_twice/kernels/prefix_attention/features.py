"""Second-order Taylor features.

With z = q.k / sqrt(f), the kernel 1 + z + z^2 / 2 equals the sum over i <= j of w_ij (q_i q_j) (k_i k_j), where both
vectors have a 1 put in front. The pairs (i, j) run through the upper triangle row by row, and the query carries all of
w, so a state is a plain sum of key products. Saved states depend on this order.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F


def feature_count(feature_dim: int) -> int:
    return (feature_dim + 1) * (feature_dim + 2) // 2


def build_feature_table(feature_dim: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The indices i and j, and the weight w, of each feature."""
    first, second = torch.triu_indices(feature_dim + 1, feature_dim + 1, device=device)
    degree = (first > 0).float() + (second > 0).float()
    weight = feature_dim ** (-degree / 2) * torch.where((first == second) & (first > 0), 0.5, 1.0)
    return first, second, weight.float()


feature_table = functools.cache(torch.inference_mode(False)(build_feature_table))  # training may use it later


def query_features(q: Tensor) -> Tensor:
    """For float32 queries [..., f]."""
    first, second, weight = feature_table(q.shape[-1], q.device)
    q = F.pad(q, (1, 0), value=1)
    return q[..., first] * q[..., second] * weight
