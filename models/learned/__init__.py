"""The `learned` choice rule: a mixture of conditional logits whose weights depend on the user's context.

`docs/learned.md` has the formulas. `Chooser` evaluates a model file on arrays.
"""

from explorank.models.learned.chooser import Chooser, ChooserState, Ranking
from explorank.models.learned.items import EncodedItems

__all__ = ["Chooser", "ChooserState", "EncodedItems", "Ranking"]
