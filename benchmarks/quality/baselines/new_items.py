"""Lists of the items that have no events."""

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.quality.baselines.events import EventMatrix, top_lists


def random_order(train: pd.DataFrame, test: pd.DataFrame, seed: int, *, items: pd.DataFrame) -> pd.DataFrame:
    users, new = pd.Index(train.userId.unique()), pd.Index(items.movieId[items.is_new])
    return top_lists(np.random.RandomState(seed).rand(len(users), len(new)), users, new)


def tfidf_neighbours(train: pd.DataFrame, test: pd.DataFrame, seed: int, *, items: pd.DataFrame) -> pd.DataFrame:
    """Sum the cubed cosines between a new item's description and those of the user's items."""
    events, new = EventMatrix(train), pd.Index(items.movieId[items.is_new])
    descriptions = items.set_index("movieId").description.fillna("")
    words = TfidfVectorizer().fit(descriptions)
    cosines = words.transform(descriptions[events.items]) @ words.transform(descriptions[new]).T
    return top_lists((events.counts() @ cosines.power(3)).toarray(), events.users, new)
