"""Data-parallel training. Without a process group there is one rank."""

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad


def get_rank() -> int:
    """Return the rank of this process."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def broadcast_from_rank_zero(tensors: list[Tensor]) -> None:
    """Overwrite `tensors` with those of rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            distributed.broadcast(tensor.detach(), src=0)


def sum_over_ranks(tensors: list[Tensor]) -> None:
    """Sum `tensors` over all ranks in place, with one all-reduce."""
    if get_world_size() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        parts = torch.split(flat, [tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


def sum_rows_over_ranks(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the union of all ranks' `rows`, and the sum of `values` for each of those rows."""
    if get_world_size() == 1:
        return rows, values
    max_length = rows.new_tensor([len(rows)])
    distributed.all_reduce(max_length, distributed.ReduceOp.MAX)
    padded = pad(rows, (0, int(max_length) - len(rows)), value=int(rows[0]))
    gathered = [torch.empty_like(padded) for _ in range(get_world_size())]
    distributed.all_gather(gathered, padded)
    union = torch.unique(torch.cat(gathered))
    sums = values.new_zeros(len(union), values.shape[1])
    sums[torch.searchsorted(union, rows)] = values
    distributed.all_reduce(sums)
    return union, sums
