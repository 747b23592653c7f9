import numpy as np

from explorank.training.learned.item_embeddings import EMBEDDING_SIZE, fit_item_embeddings


def test_items_chosen_by_the_same_users_have_similar_embeddings():
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(800), 8)
    items, vectors = fit_item_embeddings(users, users % 4 * 50 + rng.integers(0, 50, len(users)))
    same_cluster = items[:, None] // 50 == items // 50
    similarity = vectors @ vectors.T
    assert similarity[same_cluster].mean() > 0.1 > 0 > similarity[~same_cluster].mean()
    assert (np.linalg.norm(vectors, axis=1) < 1).all()


def test_users_with_one_choice_each_give_no_embeddings():
    items, vectors = fit_item_embeddings(np.arange(2000), np.arange(2000) % 7)
    assert (items.shape, vectors.shape) == ((0,), (0, EMBEDDING_SIZE))


def test_the_catalogue_may_be_smaller_than_the_embedding_size():
    rng = np.random.default_rng(0)
    items, vectors = fit_item_embeddings(np.arange(2000) // 2, rng.integers(0, 3, 2000))
    assert (items.tolist(), vectors.shape) == ([0, 1, 2], (3, EMBEDDING_SIZE))
