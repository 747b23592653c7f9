"""The public import path of `Encoding`, which configures text and categorical features for `read_log`."""

from explorank.data.logs.encoding import Encoding

__all__ = ["Encoding"]
