"""The `Estimator` interface, the baselines, and maximum-likelihood fits of the UCB-softmax models."""
