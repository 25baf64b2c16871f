"""Exact inner-product search, with FAISS where it can be used, and with torch otherwise."""

import sys
from collections.abc import Callable, Iterator
from importlib.metadata import packages_distributions
from importlib.util import find_spec

import numpy as np
import torch
from numpy.typing import NDArray
from packaging.utils import canonicalize_name

from clefkit.api import ClefkitError
from clefkit.nn import best_device

Vectors = NDArray[np.float32]
Matches = tuple[NDArray[np.int64], NDArray[np.float32]]
"""Row numbers of stored vectors, and their inner products with the query, highest first."""

_QUERY_BATCH_SIZE = 512
_MAX_K_ON_GPU = 2048
_VOLTA = (7, 0)  # The oldest card for which faiss-gpu has code.


def l2_normalise(vectors: Vectors) -> Vectors:
    """Return the rows L2-normalised, so that inner products are cosines."""
    if not np.isfinite(vectors).all():
        # FAISS would answer with position -1, which would index the last row.
        raise ClefkitError("The backbone gave features that are not finite numbers.")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.ascontiguousarray(vectors / np.maximum(lengths, 1e-12), dtype=np.float32)


def nearest(stored: Vectors, queries: Vectors, k: int) -> Iterator[Matches]:
    """Yield each query's top `k` stored vectors, or all of them if there are fewer."""
    k = min(k, len(stored))
    search = (faiss_search if _can_use_faiss(k) else torch_search)(stored, k)
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        positions, products = search(queries[start : start + _QUERY_BATCH_SIZE])
        # The two libraries break ties differently, so order ties by position.
        order = np.lexsort((positions, -products))
        positions = np.take_along_axis(positions, order, 1)
        products = np.take_along_axis(products, order, 1)
        yield from zip(positions, products, strict=True)


def _can_use_faiss(k: int) -> bool:
    # On macOS, FAISS and torch each bring an OpenMP library, and together they crash.
    if sys.platform == "darwin" or find_spec("faiss") is None:
        return False
    if best_device().type != "cuda":
        return True
    # Other GPU builds have no code for newer cards, and abort the process there.
    builds = packages_distributions().get("faiss", [])
    is_official_build = {canonicalize_name(build) for build in builds} == {"faiss-gpu"}
    return is_official_build and k <= _MAX_K_ON_GPU and torch.cuda.get_device_capability() >= _VOLTA


def faiss_search(stored: Vectors, k: int) -> Callable[[Vectors], Matches]:
    import faiss

    index: faiss.Index = faiss.IndexFlatIP(stored.shape[1])
    if best_device().type == "cuda" and faiss.get_num_gpus():
        torch.cuda.empty_cache()  # FAISS cannot use the memory that torch holds in reserve.
        index = faiss.index_cpu_to_gpus_list(index, gpus=[torch.cuda.current_device()])
    index.add(stored)

    def search(queries: Vectors) -> Matches:
        products, positions = index.search(queries, k)
        return positions, products

    return search


def torch_search(stored: Vectors, k: int) -> Callable[[Vectors], Matches]:
    index = torch.from_numpy(stored).to(best_device())

    def search(queries: Vectors) -> Matches:
        products, positions = (torch.from_numpy(queries).to(index.device) @ index.T).topk(k)
        return positions.cpu().numpy(), products.cpu().numpy()

    return search
