import json
from decimal import Decimal

import numpy as np
import pandas as pd

from explorank.service.client import Item
from explorank.service.client.requests import encode_json


def test_a_dataframe_row_is_encoded_by_name_and_a_datetime64_as_a_string():
    row = pd.DataFrame({"minutes": [40], "price": [9]}).iloc[0]
    assert json.loads(encode_json(Item("a", row)))["features"] == {"minutes": 40, "price": 9}
    assert json.loads(encode_json([pd.Series([1, 2]), np.datetime64("2026-01-01T00:00:00", "ns")])) == [
        [1, 2],
        "2026-01-01T00:00:00.000000000",
    ]


def test_a_decimal_is_encoded_as_a_number():
    assert json.loads(encode_json(Item("a", {"price": Decimal("9.50")})))["features"] == {"price": 9.5}
