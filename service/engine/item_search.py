"""Finds items by the words in their id, their feature `name` and their text."""

from itertools import compress, repeat
from operator import contains

import numpy as np

from explorank.data.item_log import split_range
from explorank.data.records import Item
from explorank.models.arrays import Ints, Mask
from explorank.models.candidates import ObjectColumn
from explorank.models.labels import list_strings


def build_search_text(item: Item) -> str:
    """Return the text in which `match_query` looks for words."""
    if not (item.labels or item.text):
        return item.item_id.casefold()
    names = list_strings(item.labels.get("name")) if item.labels else ()
    return " ".join([item.item_id, *names, item.text or ""]).casefold()


def match_query(query: str, search_texts: ObjectColumn, rows: Ints) -> Mask:
    """Return whether each of `rows` contains every word of `query`, ignoring case."""
    words = sorted(set(query.casefold().split()), key=len, reverse=True)
    is_match: Mask = np.zeros(len(rows), bool)
    for block in split_range(0, len(rows)):
        texts = search_texts[rows[block]].tolist()
        indices = np.arange(block.start, block.stop)
        for word in words:
            has_word = list(map(contains, texts, repeat(word), strict=False))
            texts = list(compress(texts, has_word))
            indices = indices[np.frombuffer(bytes(has_word), bool)]
        is_match[indices] = True
    return is_match
