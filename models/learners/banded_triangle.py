"""A lower triangular matrix that grows by rows without being copied."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy

from explorank.models.arrays import Floats

_BAND_ROWS = 256
_MIN_TRIANGULAR_SIZE = 4096  # values of the other factor; for fewer, a general product is faster


class _Band:
    """The rows from `start` to `end`, without the zero columns from `end` on."""

    def __init__(self, values: Floats) -> None:
        self.values = values
        self.end: int = values.shape[1]
        self.start = self.end - len(values)

    @cached_property
    def float32_values(self) -> Floats:
        return self.values.astype(np.float32, order="F")


class BandedTriangle:
    """An immutable lower triangular matrix (n, n), stored in bands of rows that its extensions share."""

    def __init__(self, rows: Floats, leading_bands: Sequence[_Band] = ()) -> None:
        """`rows` (k, n) are the last k rows, and `leading_bands` are full bands of the other rows."""
        self._bands = [*leading_bands]
        if len(rows) <= _BAND_ROWS:
            self._bands.append(_Band(rows))
            return
        offset = rows.shape[1] - len(rows)
        for start in range(0, len(rows), _BAND_ROWS):
            end = start + _BAND_ROWS
            self._bands.append(_Band(rows[start:end, : offset + end].copy()))

    @property
    def nbytes(self) -> int:
        """The memory use without the float32 copy, in bytes."""
        return sum([band.values.nbytes for band in self._bands])

    def replace_last_rows(self, rows: Floats) -> BandedTriangle:
        """Return the matrix (m, m) that has this one's first m − k rows, and then `rows` (k, m)."""
        kept_count = rows.shape[1] - len(rows)
        band_count, partial_count = divmod(kept_count, _BAND_ROWS)
        tail = np.zeros((partial_count + len(rows), rows.shape[1]))
        tail[partial_count:] = rows
        if partial_count:
            tail[:partial_count, :kept_count] = self._bands[band_count].values[:partial_count, :kept_count]
        return BandedTriangle(tail, self._bands[:band_count])

    def multiply(self, matrix: Floats) -> Floats:
        """Return A @ `matrix` (m, …), where A is the leading block (m, m)."""
        size = len(matrix)
        if size == (first := self._bands[0]).end:
            return np.asarray(first.values.dot(matrix))
        products = [
            band.values[: size - band.start, :size] @ matrix[: band.end]
            for band in self._bands
            if band.start <= size
        ]
        return np.asarray(products[0] if len(products) == 1 else np.concatenate(products))

    def multiply_left(self, matrix: Floats) -> Floats:
        """Return `matrix` (…, m) @ A, where A is the leading block (m, m)."""
        size = matrix.shape[-1]
        if size == (first := self._bands[0]).end:
            return np.asarray(matrix.dot(first.values))
        product: Floats = np.zeros(matrix.shape)
        for band in self._bands:
            if band.start < size:
                values = band.values[: size - band.start, :size]
                product[..., : band.end] += matrix[..., band.start : band.end] @ values
        return product

    def multiply_in_place(self, matrix: Floats) -> Floats:
        """Like `multiply`, in the precision of `matrix` (n, N), which may be overwritten."""
        is_float32 = matrix.itemsize == 4
        if len(self._bands) == 1:
            (band,) = self._bands
            values = band.float32_values if is_float32 else band.values
            if matrix.size < _MIN_TRIANGULAR_SIZE:
                return np.asarray(values.dot(matrix))
            multiply_triangle = scipy.linalg.blas.strmm if is_float32 else scipy.linalg.blas.dtrmm
            product: Floats
            if matrix.flags.f_contiguous:
                product = multiply_triangle(1, values, matrix, lower=1, overwrite_b=1)
                return product
            product = multiply_triangle(1, values, matrix.T, side=1, lower=1, trans_a=1, overwrite_b=1)
            return product.T
        # SciPy's triangular product holds the GIL, which at this size would block other requests.
        for band in reversed(self._bands):
            values = band.float32_values if is_float32 else band.values
            matrix[band.start : band.end] = values @ matrix[: band.end]
        return matrix
