"""Operations on [B, M] that torch does several times as quickly as NumPy. Only their callers import torch."""

import numpy as np


def best_positions(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of each row's highest scores, in order."""
    import torch

    return torch.from_numpy(scores).topk(min(count, scores.shape[1])).indices.numpy()


def log_sum_exp(scores: np.ndarray) -> np.ndarray:
    """Return [B, 1], with 0 for a row that has only -inf."""
    import torch

    return torch.from_numpy(scores).logsumexp(1, keepdim=True).nan_to_num(neginf=0).numpy()


def standardized(scores: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Bring each query's scores to one scale, and draw in the far ends. Their order and their signs stay."""
    import torch

    scales = np.sqrt(np.square(scores) @ (is_known / max(is_known.sum(), 1)).astype(np.float32))[:, None]
    return torch.from_numpy(scores / np.maximum(scales, 1e-15)).asinh_().numpy()
