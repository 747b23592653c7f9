"""Filters, typed features, `PATCH /v1/items` and the item search, in CPU time of one worker on SQLite."""

import argparse
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import mean, median

import msgspec
import numpy as np

from benchmarks.measurement import print_header, print_row
from explorank.data.item_filter import ItemFilter
from explorank.service.engine.features import ItemInput
from explorank.service.engine.item_updates import ItemPatch, patch_items
from explorank.service.engine.items import list_items, put_items
from explorank.service.engine.ranking import RankRequest, rank_candidates
from explorank.service.engine.ratings import RatingRequest, record_ratings
from explorank.service.engine.service import Service
from explorank.service.settings import Settings, StoreSettings

ROUND_COUNT = 21
SHOP_FILTER = {"in_stock": True, "price": {"lt": 20}, "tags": {"in": ["t1"]}}
ALL_ITEMS_FILTER = {"price": {"gte": 0}, "tags": {"not_in": ["banned"]}}


def make_typed_item(index, rng):
    """Five columns: a number, a boolean, one of 1,000 brands, three of 200 tags, and one of 20 categories."""
    price, stock, brand, *tags = rng.random(6).tolist()
    features = {
        "price": 100 * price,
        "in_stock": stock < 0.9,
        "brand": f"b{int(1000 * brand)}",
        "tags": [f"t{int(200 * tag**3)}" for tag in tags],
    }
    return ItemInput(
        f"i{index}", features, category=f"c{index % 20}", text=f"Product number {index} of the shop"
    )


def make_numeric_item(index, rng):
    return ItemInput(f"i{index}", rng.normal(size=5).tolist())


@contextmanager
def open_shop(item_count, make_item):
    """Yields a worker with `item_count` items and a user `u` with 20 ratings."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        service = Service(Settings(StoreSettings(data_dir=Path(directory), durability="none", timeout=60)))
        with closing(service.store):
            for start in range(0, item_count, 100_000):
                indices = range(start, min(start + 100_000, item_count))
                put_items(service, [make_item(index, rng) for index in indices])
            ratings = [RatingRequest("u", ItemInput(f"i{index}"), 1 + index % 5) for index in range(20)]
            record_ratings(service, ratings)
            yield service


def measure_milliseconds(function, *arguments, **keywords):
    start = time.process_time()
    function(*arguments, **keywords)
    return 1000 * (time.process_time() - start)


def measure_rankings(item_count):
    with open_shop(item_count, make_numeric_item) as numeric, open_shop(item_count, make_typed_item) as typed:
        cases = {
            "5 numeric columns": (numeric, None),
            "5 typed columns": (typed, None),
            "typed, filtered by stock, price and tag": (typed, SHOP_FILTER),
            "typed, in stock (90% of the items)": (typed, {"in_stock": True}),
            "typed, a filter that all items pass": (typed, ALL_ITEMS_FILTER),
        }
        times = {name: [] for name in cases}
        for _ in range(ROUND_COUNT):
            for name, (service, conditions) in cases.items():
                request = RankRequest("u", top_k=10, filter=msgspec.convert(conditions, ItemFilter | None))
                times[name].append(measure_milliseconds(rank_candidates, service, request))
    print_header(f"a rank of {item_count:,} items", "median ms")
    for name, values in times.items():
        print_row(name, f"{median(values):.1f}")


def measure_updates(item_count):
    """A second worker reads each change, and ranks 1,000 candidates that include 100 of the changed items."""
    rng = np.random.default_rng(1)
    with open_shop(item_count, make_typed_item) as writer:
        reader = Service(writer.settings)
        reader.get_shared_state()
        patch_times = []
        rank_times = []
        for _ in range(ROUND_COUNT):
            item_ids = [f"i{index}" for index in rng.choice(item_count, 1900, replace=False).tolist()]
            patches = [ItemPatch(item_id, {"price": 100 * rng.random()}) for item_id in item_ids[:1000]]
            patch_times.append(measure_milliseconds(patch_items, writer, patches))
            request = RankRequest("u", candidates=item_ids[900:], top_k=10)
            rank_times.append(measure_milliseconds(rank_candidates, reader, request))
        reader.store.close()
        conditions = msgspec.convert(SHOP_FILTER, ItemFilter)
        filter_times = [
            measure_milliseconds(list_items, writer, limit=50, filter=conditions) for _ in range(5)
        ]
        search_times = [measure_milliseconds(list_items, writer, limit=50, q="number 123") for _ in range(5)]
    medians = map(median, (rank_times, filter_times, search_times))
    times = (median(patch_times), mean(patch_times), *medians)
    print_row(f"{item_count:,}", *(f"{value:.0f}" for value in times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranked-items", type=int, default=100_000)
    parser.add_argument("--catalogue-sizes", type=int, nargs="*", default=[10_000, 1_000_000])
    options = parser.parse_args()
    if options.ranked_items:
        measure_rankings(options.ranked_items)
    print_header(
        "items",
        "PATCH of 1,000 prices, median ms",
        "mean ms",
        "another worker's next rank, ms",
        "a filtered page, ms",
        "a search, ms",
    )
    for item_count in options.catalogue_sizes:
        measure_updates(item_count)


if __name__ == "__main__":
    main()
