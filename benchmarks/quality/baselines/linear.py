"""Linear models, with the penalty chosen by cross-validation."""

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

from benchmarks.quality.baselines.features import linear_features
from benchmarks.quality.measures import binary_labels


def logistic_regression(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    train_matrix, test_matrix = linear_features(train, test)
    model = LogisticRegression(solver="newton-cg")
    search = GridSearchCV(model, {"C": [0.01, 0.03, 0.1, 0.3, 1]}, scoring="neg_log_loss", cv=_folds(seed))
    search.fit(train_matrix, binary_labels(train))
    return test[["row"]].assign(score=search.predict_proba(test_matrix)[:, 1])


def ridge(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    train_matrix, test_matrix = linear_features(train, test)
    search = GridSearchCV(Ridge(), {"alpha": [2, 5, 10, 20, 50]}, scoring="neg_mean_squared_error", cv=_folds(seed))
    search.fit(train_matrix, train.rating)
    return test[["row"]].assign(score=search.predict(test_matrix))


def tfidf_logistic_regression(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    # The default pattern drops "a" and "I", which bear on whether a sentence is grammatical.
    words = TfidfVectorizer(token_pattern=r"\w+")
    model = make_pipeline(words, LogisticRegression(solver="newton-cg", class_weight="balanced"))
    grid = {"tfidfvectorizer__ngram_range": [(1, 2), (1, 3)], "logisticregression__C": [0.1, 0.3, 1, 3, 10]}
    search = GridSearchCV(model, grid, scoring="matthews_corrcoef", cv=_folds(seed))
    search.fit(train.sentence, train.label)
    return test[["row"]].assign(prediction=search.predict(test.sentence))


def _folds(seed: int) -> KFold:
    return KFold(5, shuffle=True, random_state=seed)
