"""The orthogonal matrices that spread a vector's energy over its channels. Vectors are multiplied from the right."""

import math

import torch
from torch import Tensor


def hadamard(size: int) -> Tensor:
    """The normalized Sylvester matrix, in float64.

    Sizes such as 80 and 96 have none. Their odd factor gets a discrete Hartley matrix, which is also orthogonal,
    symmetric and nearly flat.
    """
    odd = size // (size & -size)
    angles = torch.outer(*[torch.arange(odd, dtype=torch.float64)] * 2) * (2 * math.pi / odd)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / math.sqrt(size)


def bit_reversal(size: int) -> Tensor:
    """Entry i is i with its bits reversed; for other sizes than powers of two, its rank among those."""
    width = (size - 1).bit_length()
    return torch.tensor([int(f"{index:0{width}b}"[::-1], 2) for index in range(size)]).argsort().argsort()


def paper_mixing(eigenvalues: Tensor) -> Tensor:
    """H·P of the paper: column bitreverse(i) is the column of H that belongs to the i-th largest eigenvalue."""
    size = len(eigenvalues)
    mixing = torch.empty(size, size, dtype=torch.float64)
    mixing[:, bit_reversal(size)] = hadamard(size)[:, eigenvalues.argsort(descending=True)]
    return mixing


def paper_rotation(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The paper's R = U·H·P for a covariance [D, D], and the ascending eigenvalues; both in float64."""
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double().cpu())
    return eigenvectors @ paper_mixing(eigenvalues), eigenvalues
