"""The public import path of `Encoding`. The learned model is fitted in `explorank.training.learned`."""
