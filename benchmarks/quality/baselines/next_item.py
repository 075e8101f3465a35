"""The next item, from the last one alone."""

import numpy as np
import pandas as pd

from benchmarks.quality.baselines.events import EventMatrix, top_lists


def after_last_item(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The unseen items that most often follow the user's last one. Popularity breaks ties."""
    events = EventMatrix(train.sort_values(["userId", "timestamp"]))
    items = events.item_codes
    has_next = np.append(np.diff(events.user_codes) == 0, False)
    transitions = np.zeros((len(events.items), len(events.items)))
    np.add.at(transitions, (items[has_next], np.roll(items, -1)[has_next]), 1)
    scores = transitions[items[~has_next]] + events.popularity() / len(train)
    scores[events.user_codes, items] = -np.inf
    return top_lists(scores, events.users, events.items)
