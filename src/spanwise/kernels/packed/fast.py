"""What a fast kernel for packed products has to offer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spanwise.kernels.packed.layout import Packed
from spanwise.kernels.packed.routing import Routing

Linear = Callable[[Tensor, Tensor | None], Tensor]  # takes inputs of (..., columns), and a bias
Product = Callable[[Tensor, Packed], Tensor]
Stack = Packed | Tensor  # of experts. A full-size one is (experts, rows, columns): contiguous, or else its `mT` is


class FastKernel:
    """Faster products than the plain path's, for any number of rows of inputs but none. They record no gradients."""

    name: str
    proof_rows: tuple[int, ...] = (1, 2, 63)  # numbers of inputs that take each of `product`'s variants
    proof_tokens: tuple[int, ...] = (1, 19)  # the same for `experts_product`, with tokens that choose two experts
    routes = False  # it has `experts_product`
    rounds_to: torch.dtype | None = None  # whatever the inputs' dtype

    def runs(self, matrix: Packed, dtype: torch.dtype) -> bool:
        """Whether it is made for this matrix or stack where it is, and for inputs of this dtype."""
        raise NotImplementedError

    def runs_full_size(self, stack: Tensor) -> bool:
        """Whether `experts_product` takes this stack of unquantized experts, with inputs of the same dtype."""
        return False

    def prepare(self, matrix: Packed) -> Packed:
        """The matrix as the kernel needs it. The codes may be rearranged in place."""
        return matrix

    def product(self, inputs: Tensor, matrix: Packed) -> Tensor:
        """`inputs @ matrix.T`, for inputs of (count, columns) with any strides, which aren't yet in `matrix.order`."""
        raise NotImplementedError

    def for_many_rows(self, matrix: Packed) -> Product | None:
        """What `product` turns to with more rows than a proof has room for, if anything. It is proved with few."""
        return None

    def bind(self, matrix: Packed) -> Linear:
        """A linear layer's whole call. A kernel overrides this to work out only once what depends on the matrix."""
        return partial(linear, self.product, matrix)

    def experts_product(self, inputs: Tensor, stack: Stack, routing: Routing) -> Tensor:
        """Each pair's inputs times its expert's matrix, as (pairs, rows) and unsorted. It never waits for a GPU.

        `inputs` has a row for each token, or one for each pair. The rows of other ranks' pairs may hold anything.
        """
        raise NotImplementedError


def linear(product: Product, matrix: Packed, inputs: Tensor, bias: Tensor | None) -> Tensor:
    output = product(inputs.reshape(-1, matrix.columns), matrix).view(*inputs.shape[:-1], matrix.rows)
    return output if bias is None else output + bias.to(output.dtype)
