"""Rows as matrices, in the forms that suit a linear model and trees. They use the columns that our models use."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder, normalize

NOT_FEATURES = ["label", "rating", "timestamp", "row"]
BUCKETS = 16
# A user has few rows in each genre. A smaller input penalizes these weights more than the ids'.
USER_GENRE_SCALE = 0.5


def linear_features(train: pd.DataFrame, test: pd.DataFrame) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """One-hot ids, numbers both on a log scale and in quantile buckets, and genres both alone and for each user."""
    rows = pd.concat([train, test], ignore_index=True)
    ids, numbers = _ids_and_numbers(rows)
    blocks = []
    for name, values in numbers.items():
        logged = np.arcsinh(values).to_frame()
        blocks.append(np.nan_to_num(StandardScaler().fit(logged[: len(train)]).transform(logged)))
        boundaries = values[: len(train)].quantile(np.arange(1, BUCKETS) / BUCKETS).unique()
        ids[name] = np.where(values.isna(), -1, np.searchsorted(boundaries, values))
    blocks.append(OneHotEncoder(handle_unknown="ignore").fit(ids[: len(train)]).transform(ids))
    if "genres" in rows:
        user_genres = [
            {f"{user} {genre}": 1 for genre in genres.split("|")}
            for user, genres in zip(rows.userId, rows.genres, strict=True)
        ]
        blocks.append(_genres(rows))
        blocks.append(USER_GENRE_SCALE * normalize(DictVectorizer().fit_transform(user_genres)))
    matrix = sparse.hstack([sparse.csr_matrix(block) for block in blocks], format="csr")
    return matrix[: len(train)], matrix[len(train) :]


def tree_features(
    train: pd.DataFrame, targets: np.ndarray, test: pd.DataFrame, *, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Numbers, genres, and each id's count and smoothed mean target, which trees use better than one-hot ids."""
    rows = pd.concat([train, test], ignore_index=True)
    ids, numbers = _ids_and_numbers(rows)
    train_ids = ids[: len(train)]
    # A training row's means come from the other folds, so that they do not give its own target away.
    encoder = TargetEncoder(target_type="continuous", smooth=5, cv=KFold(10, shuffle=True, random_state=seed))
    means = np.vstack([encoder.fit_transform(train_ids, targets), encoder.transform(ids[len(train) :])])
    counts = np.column_stack([ids[name].map(train_ids[name].value_counts()).fillna(0) for name in ids])
    # A test row is not among the counted rows, so a training row must not count itself.
    counts[: len(train)] -= 1
    blocks = [numbers.to_numpy(dtype=float), means, counts]
    if "genres" in rows:
        blocks.append(_genres(rows).toarray())
    matrix = np.hstack(blocks)
    return matrix[: len(train)], matrix[len(train) :]


def _ids_and_numbers(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Ids are given as integer codes, which scikit-learn's encoders handle much faster than text."""
    features = rows.drop(columns=[*NOT_FEATURES, "genres"], errors="ignore")
    ids = features.select_dtypes(exclude="number").apply(lambda values: pd.factorize(values)[0])
    return ids, features.select_dtypes("number")


def _genres(rows: pd.DataFrame) -> sparse.csr_matrix:
    return CountVectorizer(token_pattern=r"[^|]+").fit_transform(rows.genres)
