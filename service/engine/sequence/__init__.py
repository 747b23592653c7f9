"""The service's side of the choice sequence, which `data/choice_sequence.py` describes."""
