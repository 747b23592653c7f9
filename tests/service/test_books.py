"""Real histories over HTTP, through two workers and a restart, against the textbook."""

import numpy as np
import pandas as pd

from tests.reference import textbook
from tests.servers import ExplorankServer

GP = {"prior_mean": 5, "prior_variance": 1, "noise_variance": 1, "length_scale": 2}
BMT = {"prior_mean": 5, "prior_variance": 5, "noise_variance": 0.2}


def test_every_user_gets_the_textbook_posterior(data_directory, store_options, tmp_path):
    events = pd.read_csv(data_directory / "books" / "events.csv")
    books = pd.read_csv(data_directory / "books" / "items.csv", index_col=0)
    coordinates = books[["x", "y"]].astype(float)
    with ExplorankServer(tmp_path, *store_options) as service:
        http = service.http
        http.put("/v1/models/default", json={"features": ["x", "y"], "feature_scale": [1, 1], "tau": 1, **GP})
        http.put("/v1/models/tracker", json={"learner": "bmt", "tau": 1, **BMT})
        http.put(
            "/v1/items",
            json={
                "items": [{"item_id": b, "features": xy} for b, xy in coordinates.to_dict("index").items()]
            },
        )
        ratings = events.to_dict("records")
        for rating in ratings[:500]:
            assert http.post("/v1/ratings", json=rating, headers={"Connection": "close"}).status_code == 201
        assert not http.post("/v1/ratings/batch", json={"ratings": ratings[500:]}).json()["refused"]
        service.kill()
        service.start()
        for user, user_events in events.groupby("user_id"):
            posteriors = {
                "default": textbook.predict_gp(
                    coordinates.loc[user_events.item_id].to_numpy(),
                    user_events.rating,
                    coordinates.to_numpy(),
                    **GP,
                ),
                "tracker": textbook.predict_bmt(user_events.item_id, user_events.rating, books.index, **BMT),
            }
            for model, (mean, sd) in posteriors.items():
                options = http.post("/v1/rank", json={"user_id": user, "model": model}).json()["options"]
                served = {o["item_id"]: (o["mean"], o["sd"], o["probability"]) for o in options}
                expected = np.c_[
                    mean, sd, np.exp(textbook.compute_log_probabilities(mean, sd, beta=1, tau=1))
                ]
                assert np.abs([served[book] for book in books.index] - expected).max() < 1e-9
