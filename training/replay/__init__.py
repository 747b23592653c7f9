"""Turns an event log into batches of choices with their candidate sets, and replays a learner on them."""
