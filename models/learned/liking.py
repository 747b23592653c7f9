"""The probability that a user likes an item, which the order `value` multiplies by that of choosing it."""

from collections.abc import Mapping

import numpy as np

from explorank.models.arrays import Floats
from explorank.models.learned.term_inputs import TermInputs

_OFFSET_PRIOR_RATINGS = 2
_PROFILE_PRIOR_RATINGS = 4
_MAX_SCORE = 2


def compute_log_like_probability(inputs: TermInputs, liking: Mapping[str, float], beta: float) -> Floats:
    """Return log sigmoid(rating logit + profile logit), shape (B, N), given a model file's `learned.liking`.

    The rating logit compares the candidate's UCB with a threshold that follows the user's own mean rating.
    The *profile* is the sum of the recent choices' feature directions, weighted by their scores. A fitted GP
    explains six equal ratings of one genre by the user's offset, and the profile keeps that evidence. Its
    weight is cubic in its length, so it is negligible unless the ratings agree.
    """
    history = inputs.history
    scores = history.scores.clip(-_MAX_SCORE, _MAX_SCORE)
    rating_counts = history.rated.sum(axis=2)
    offsets = scores.sum(axis=2) / (rating_counts + _OFFSET_PRIOR_RATINGS) * history.space.rating_sd
    ucb = inputs.moments.mean + beta * inputs.moments.sd
    rating_logits = ((ucb - (liking["threshold"] + offsets)) / liking["scale"]).clip(-1e4, 1e4)

    profile = scores @ history.directions
    norms = np.sqrt(np.vecdot(profile, profile)) + 1e-9
    lengths = norms / (rating_counts + _PROFILE_PRIOR_RATINGS)
    weights = np.minimum(liking["profile_weight"] * lengths**3, liking["max_profile_weight"]) / norms
    # Relative to the recent choice that is best aligned with the profile, if any is.
    references = (profile @ history.directions.mT).max(axis=2, initial=0)
    logits = rating_logits.astype(np.float32) + weights * (
        inputs.compute_feature_affinity(scores) - references
    )
    magnitudes: Floats = np.abs(logits).clip(max=30)
    tails: Floats = np.exp(-magnitudes)
    log_probabilities: Floats = np.minimum(logits, 0) - np.log(1 + tails)
    return log_probabilities
