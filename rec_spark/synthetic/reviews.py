"""Generate short reviews for text classification."""

import numpy as np
import pandas as pd

_VERDICTS = {
    "good": ("great", "lovely", "superb"),
    "fair": ("average", "plain", "passable"),
    "bad": ("awful", "dull", "poor"),
}
_FILLERS = ("the", "film", "book", "plot", "was", "rather", "very", "and", "i", "found", "it")
WORDS = (*_FILLERS, *(word for words in _VERDICTS.values() for word in words))


def generate_reviews(rows: int, *, seed: int = 0) -> pd.DataFrame:
    """Generate reviews in which one word of each `sentence` determines its `label`."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(list(_VERDICTS), rows)
    sentences = []
    for label in labels:
        verdict = generator.choice(_VERDICTS[label])
        fillers = generator.choice(_FILLERS, generator.integers(2, 9))
        sentences.append(" ".join(generator.permutation([verdict, *fillers])))
    return pd.DataFrame({"sentence": sentences, "label": labels})
