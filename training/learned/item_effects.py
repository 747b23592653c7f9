"""Estimates each item's rating bias, controlling for each user's rating bias."""

import numpy as np

from explorank.models.arrays import Floats, Ints

# Shrinkage is a pseudo-count of zero residuals for each item. At infinity, all item effects are equal.
_ITEM_SHRINKAGE_GRID = np.append(2.0 ** np.arange(-2, 8, 0.5), np.inf)
_RIDGE_GRID = np.append(4.0 ** np.arange(9), np.inf)
_USER_SHRINKAGE = 2.0
_INITIAL_ITEM_SHRINKAGE = 2.0
_ITERATION_COUNT = 8


def estimate_item_effects(
    user: Ints, item: Ints, *, residual: Floats, features: Floats
) -> tuple[Floats, Floats]:
    """Return each item's effect (items,), and for each rating its item's leave-one-user-out effect.

    A user's repeated ratings of an item count once, as their mean. Effects shrink toward a ridge regression
    on `features` (items, d), by the amount that minimises the leave-one-user-out error.
    """
    item_count = len(features)
    pairs, pair_index, repeat_counts = np.unique(
        user.astype(np.int64) * item_count + item, return_inverse=True, return_counts=True
    )
    pair_user, pair_item = np.divmod(pairs, item_count)
    pair_mean = np.bincount(pair_index, residual) / repeat_counts
    item_counts = np.bincount(pair_item, minlength=item_count)
    user_counts = np.bincount(pair_user)

    def estimate_user_bias(errors: Floats) -> Floats:
        return np.asarray((np.bincount(pair_user, errors) / (user_counts + _USER_SHRINKAGE))[pair_user])

    effects = np.zeros(item_count)
    for _ in range(_ITERATION_COUNT):  # alternating least squares
        adjusted = pair_mean - estimate_user_bias(pair_mean - effects[pair_item])
        sums = np.bincount(pair_item, adjusted, item_count)
        effects = sums / (item_counts + _INITIAL_ITEM_SHRINKAGE)

    reliability = item_counts / (item_counts + _INITIAL_ITEM_SHRINKAGE)
    predicted = _predict_leave_one_out(features, sums / item_counts.clip(1), reliability)
    unexplained = sums - item_counts * predicted
    pair_mean -= predicted[pair_item]
    other_sums = unexplained[pair_item] - adjusted + predicted[pair_item]
    other_counts = item_counts[pair_item] - 1

    def compute_error(shrinkage: float) -> float:
        errors = pair_mean - other_sums / (other_counts + shrinkage)
        return float(errors @ (errors - estimate_user_bias(errors)))

    shrinkage = min(_ITEM_SHRINKAGE_GRID[::-1], key=compute_error)
    held_out_effects = predicted[pair_item] + other_sums / (other_counts + shrinkage)
    return predicted + unexplained / (item_counts + shrinkage), held_out_effects[pair_index]


def _predict_leave_one_out(features: Floats, target: Floats, weight: Floats) -> Floats:
    """Predict each row's `target` by a weighted ridge regression on the other rows.

    scikit-learn's `RidgeCV` does not accept the infinite penalty that ignores uninformative features.
    """
    (observed,) = weight.nonzero()
    root_weight = np.sqrt(weight[observed])
    left, singular, right = np.linalg.svd(features[observed] * root_weight[:, None], full_matrices=False)
    weighted_target = target[observed] * root_weight
    projected = weighted_target @ left

    def compute_errors(ridge: float) -> Floats:  # leaving a row out divides its residual by 1 − its leverage
        factors = singular**2 / (singular**2 + ridge)
        return np.asarray((weighted_target - left @ (factors * projected)) / (1 - left**2 @ factors))

    ridge = min(_RIDGE_GRID[::-1], key=lambda ridge: float(np.sum(compute_errors(ridge) ** 2)))
    predicted: Floats = features @ (singular / (singular**2 + ridge) * projected @ right)
    # A linear trend must not extrapolate beyond the fitted values of the items that support it.
    predicted = predicted.clip(*np.quantile(predicted[observed], [0.01, 0.99]))
    predicted[observed] = target[observed] - compute_errors(ridge) / root_weight
    return np.asarray(predicted)
