"""The differentiable product of a sparse matrix of ids and an embedding table."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from leaffold.core.heads.neural.network import pool_bags, to_simd_view
from leaffold.core.linear.matrices import CsrMatrix


def embed_bags(bags: CsrMatrix, table: torch.Tensor) -> torch.Tensor:
    """Return `bags @ table`. On a CPU, PyTorch would sort the ids for the gradient, which takes most of a step."""
    return _CpuEmbeddingBag.apply(table, bags) if table.device.type == "cpu" else embed_bags_with_torch(bags, table)


def embed_bags_with_torch(bags: CsrMatrix, table: torch.Tensor) -> torch.Tensor:
    entry_count = bags.indptr[-1]
    indices = torch.as_tensor(bags.indices[:entry_count].astype(np.int64), device=table.device)
    offsets = torch.as_tensor(bags.indptr[:-1], device=table.device)
    values = torch.as_tensor(bags.data[:entry_count], device=table.device)
    return functional.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=values)


class _CpuEmbeddingBag(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: torch.Tensor, bags: CsrMatrix) -> torch.Tensor:
        context.bags = bags
        context.shape = table.shape
        return torch.from_numpy(pool_bags(bags, table.detach().numpy()))

    @staticmethod
    def backward(context: Any, output_gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        bags: CsrMatrix = context.bags
        errors = output_gradient.contiguous().numpy()
        gradient = np.zeros(context.shape, np.float32)
        bags.add_gradient(slice(0, len(errors)), to_simd_view(errors), to_simd_view(gradient))
        return torch.from_numpy(gradient), None
