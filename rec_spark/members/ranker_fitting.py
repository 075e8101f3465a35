"""Fitting the small ranker that corrects the order of each query's shortlist.

Shapes use Q for the queries, S for a shortlist's items and F for the signals.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rec_spark.members.blend import Blend, member_of

_UNITS = 32
_STEPS = 300
_QUERIES_PER_STEP = 64
# All the queries of a step share the items' own signals, by which a ranker could learn single items. Noise of this
# many standard deviations prevents that.
_ITEM_NOISE = 0.3


class Shortlists(NamedTuple):
    values: np.ndarray
    """[Q, S, F]"""
    logits: np.ndarray
    """[Q, S]: the weighted sums, in descending order."""
    hits: np.ndarray
    hits_of_one: np.ndarray
    """[Q, S]: the same for the list of the best single member."""
    wanted_counts: np.ndarray
    users: np.ndarray
    folds: np.ndarray


def fit_ranker(shortlists: Shortlists, is_fitted_on: np.ndarray, blend: Blend, *, seed: int) -> Blend:
    """Each wanted item competes with the unwanted ones. A query counts as the square root of its hits."""
    import torch

    rows = np.flatnonzero(is_fitted_on & shortlists.hits.any(axis=1))
    if not len(rows):
        return blend
    generator, hits = torch.Generator().manual_seed(seed), shortlists.hits[rows]
    raw = shortlists.values[rows]
    means, deviations = raw.mean(axis=(0, 1), dtype=float), np.maximum(raw.std(axis=(0, 1), dtype=float), 0.1)
    values = torch.from_numpy((raw - means.astype(np.float32)) / deviations.astype(np.float32))
    offsets = torch.from_numpy(np.maximum(shortlists.logits[rows], -1e4))
    targets = torch.from_numpy(hits / np.sqrt(hits.sum(axis=1, keepdims=True), dtype=np.float32))
    noise = _ITEM_NOISE * torch.tensor([member_of(name) == "trending" for name in blend.signals])
    hidden = (torch.randn(len(means), _UNITS, generator=generator) / math.sqrt(3 * len(means))).requires_grad_()
    biases, output = (torch.zeros(_UNITS, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.AdamW([hidden, biases, output], lr=0.01, weight_decay=0.1)
    # Few queries are gone through at most so many times.
    step_count = min(_STEPS, 20 * len(rows) // _QUERIES_PER_STEP + 1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    with torch.enable_grad():
        for _ in range(step_count):
            batch = torch.randint(len(rows), (_QUERIES_PER_STEP,), generator=generator)
            noisy = values[batch] + noise * torch.randn(values.shape[1:], generator=generator)
            logits = offsets[batch] + (noisy @ hidden + biases).relu() @ output
            unwanted = logits.masked_fill(targets[batch] > 0, -1e4).logsumexp(1, keepdim=True)
            optimizer.zero_grad()
            (targets[batch] * torch.nn.functional.softplus(unwanted - logits)).sum(1).mean().backward()
            optimizer.step()
            schedule.step()
    scaled = hidden.detach().numpy().T / deviations
    layer = np.column_stack([scaled, biases.detach().numpy() - scaled @ means])
    return blend.model_copy(update={"hidden": tuple(map(tuple, layer.tolist())), "output": tuple(output.tolist())})


def averaged(blends: Sequence[Blend]) -> Blend:
    """Return the mean of the folds' blends, whose ranker has all their units."""
    return Blend(
        signals=blends[0].signals,
        weights=tuple(np.mean([each.weights for each in blends], axis=0).tolist()),
        hidden=tuple(unit for each in blends for unit in each.hidden),
        output=tuple(weight / len(blends) for each in blends for weight in each.output),
    )
