"""The baseline for import and export: a CSV file into the stock service's Redis, and from there to Parquet.

REDIS_URL=... python -m benchmarks.stock_transfer import|export FILE
"""

import csv
import json
import sys
from itertools import islice

from marshmallow import INCLUDE

from benchmarks.stock_service import RATING, store

BATCH_SIZE = 5000


def import_ratings(path):
    with open(path, newline="") as stream:
        rows = csv.DictReader(stream)
        while batch := list(islice(rows, BATCH_SIZE)):
            pipeline = store.pipeline(transaction=False)
            for rating in RATING.load(batch, many=True, unknown=INCLUDE):
                pipeline.rpush(f"stock:user:{rating['user_id']}", json.dumps(rating))
            pipeline.execute()


def export_ratings(path):
    import pandas as pd

    keys, ratings = store.scan_iter("stock:user:*", count=BATCH_SIZE), []
    while batch := list(islice(keys, BATCH_SIZE)):
        pipeline = store.pipeline(transaction=False)
        for key in batch:
            pipeline.lrange(key, 0, -1)
        ratings += [json.loads(row) for rows in pipeline.execute() for row in rows]
    pd.DataFrame(ratings).to_parquet(path, compression="zstd")


if __name__ == "__main__":
    {"import": import_ratings, "export": export_ratings}[sys.argv[1]](sys.argv[2])
