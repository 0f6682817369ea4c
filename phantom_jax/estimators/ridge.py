"""Ridge regression for any number of penalties from one eigendecomposition."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy import linalg


class LinearModel(NamedTuple):
    """An affine map, with the parameter names of `flax.linen.Dense`."""

    kernel: Float[np.ndarray, "terms outputs"]
    bias: Float[np.ndarray, " outputs"]

    def __call__(self, x: Float[np.ndarray, "rows terms"]) -> Float[np.ndarray, "rows outputs"]:
        return x @ self.kernel + self.bias


class RidgePath(NamedTuple):
    """The sufficient statistics for minimizing `|x W + b - y|^2 + penalty |W|^2`.

    Attributes:
        mean_x: The mean of the inputs.
        eigenvalues: The nonzero eigenvalues of the centered inputs' scatter matrix.
        eigenvectors: The corresponding eigenvectors.
        mean_y: The mean of the targets.
        moments: The centered `x.T @ y`, in the basis of `eigenvectors`.
    """

    mean_x: Float[np.ndarray, " terms"]
    eigenvalues: Float[np.ndarray, " rank"]
    eigenvectors: Float[np.ndarray, "terms rank"]
    mean_y: Float[np.ndarray, " outputs"]
    moments: Float[np.ndarray, "rank outputs"]

    def solve(self, penalty: float, prior: np.ndarray | None = None) -> LinearModel:
        """Returns the ridge solution, which `penalty` shrinks toward the kernel `prior`, or 0."""
        moments = self.moments
        if prior is not None:
            moments = moments - self.eigenvalues[:, None] * (self.eigenvectors.T @ prior)
        kernel = self.eigenvectors @ (moments / (self.eigenvalues + penalty)[:, None])
        kernel = kernel if prior is None else kernel + prior
        return LinearModel(kernel, self.mean_y - self.mean_x @ kernel)


class RidgeSums(NamedTuple):
    """The sums over rows that determine a `RidgePath`. Those of disjoint sets of rows add up."""

    row_count: int
    sum_x: Float[np.ndarray, " terms"]
    sum_y: Float[np.ndarray, " outputs"]
    scatter: Float[np.ndarray, "terms terms"]
    cross_products: Float[np.ndarray, "terms outputs"]

    @classmethod
    def from_rows(cls, x: Float[np.ndarray, "rows terms"], y: Any) -> Self:
        """Sums over `x` and the targets `y` `[rows, outputs]`, which may be sparse."""
        return cls(len(x), x.sum(0), y.sum(0), x.T @ x, (y.T @ x).T)

    @classmethod
    def combine(cls, parts: Iterable[Self]) -> Self:
        """Adds `parts` one at a time, in constant memory."""
        return functools.reduce(lambda a, b: cls(*map(operator.add, a, b)), parts)

    def decompose(self) -> RidgePath:
        """Returns the solutions for the summed rows."""
        mean_x, mean_y = self.sum_x / self.row_count, self.sum_y / self.row_count
        eigenvalues, eigenvectors = _decompose_scatter(self.scatter - np.outer(self.sum_x, mean_x))
        moments = eigenvectors.T @ (self.cross_products - np.outer(self.sum_x, mean_y))
        return RidgePath(mean_x, eigenvalues, eigenvectors, mean_y, moments)


class LeaveOneOutRidge:
    """Stores the decomposed inputs, so that refits and leave-one-out predictions are cheap."""

    def __init__(self, x: Float[np.ndarray, "rows terms"]) -> None:
        self._mean = x.mean(0)
        x = x - self._mean
        if len(x) < x.shape[1]:  # The smaller Gram matrix has the same nonzero eigenvalues.
            self._eigenvalues, left_vectors = _decompose_scatter(x @ x.T)
            self._eigenvectors = x.T @ (left_vectors / np.sqrt(self._eigenvalues))
            self._projected = left_vectors * np.sqrt(self._eigenvalues)
        else:
            self._eigenvalues, self._eigenvectors = _decompose_scatter(x.T @ x)
            self._projected = x @ self._eigenvectors
        self._leverages: dict[float, np.ndarray] = {}

    def fit(self, y: Float[np.ndarray, "rows outputs"]) -> RidgePath:
        """Returns the solutions for the targets `y`."""
        moments = self._projected.T @ (y - y.mean(0))
        return RidgePath(self._mean, self._eigenvalues, self._eigenvectors, y.mean(0), moments)

    def predict_leave_one_out(
        self, path: RidgePath, y: np.ndarray, penalty: float, rows: slice
    ) -> np.ndarray:
        """Computes exact leave-one-out predictions from the leverages.

        Args:
            path: The result of `fit(y)`.
            y: The targets, shape `[all rows, outputs]`.
            penalty: The ridge penalty.
            rows: The rows to predict.

        Returns:
            Predictions of shape `[rows, outputs]`.
        """
        inverse, projected = 1 / (self._eigenvalues + penalty), self._projected
        if penalty not in self._leverages:
            self._leverages[penalty] = np.square(projected) @ inverse + 1 / len(projected)
        leverage = self._leverages[penalty][rows, None]
        fitted = projected[rows] @ (path.moments * inverse[:, None]) + path.mean_y
        return (fitted - leverage * y[rows]) / np.maximum(1 - leverage, 1e-4)


def _decompose_scatter(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues above rounding error and their eigenvectors. Overwrites `matrix`."""
    values, vectors = linalg.eigh(matrix, driver="evd", overwrite_a=True, check_finite=False)
    is_nonzero = values > 1e-6 * max(values[-1], 1)
    return values[is_nonzero], vectors[:, is_nonzero]
