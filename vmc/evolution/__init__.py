"""Real time: a second driver over the sampler, the estimator and the solver of training."""
