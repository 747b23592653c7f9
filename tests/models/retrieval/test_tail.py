import numpy as np
from pytest import approx

from explorank.models.retrieval.tail import TailSampler


def test_weights_are_unbiased_for_every_candidate_outside_the_shortlist():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 101).astype(np.float32)
    shortlist = np.r_[0, 16:32, 47, 100]  # includes a whole group, and the ends of groups
    sampler = TailSampler(logits, shortlist)
    samples = [sampler.draw_sample(500, rng) for _ in range(400)]
    mean_weights = np.mean([np.bincount(draws, weights, 101) for draws, weights in samples], axis=0)
    assert not mean_weights[shortlist].any()
    assert np.delete(mean_weights, shortlist) == approx(1, abs=0.15)
