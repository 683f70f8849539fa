"""Finds episodes that are the same, though their seeds and so their keys differ.

A seed changes nothing for a policy without noise, on a task whose furniture has one place.
"""

import hashlib
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def action_digests(actions: pa.ChunkedArray) -> pa.Array:
    steps = pc.list_flatten(actions)
    values = pc.list_flatten(steps).to_numpy()
    edges = edges_of(steps)[edges_of(actions)]
    digests = (hashlib.sha256(values[a:b]).digest() for a, b in itertools.pairwise(edges))
    return pa.array(digests, pa.binary())


def edges_of(lists: pa.ChunkedArray) -> np.ndarray:
    """Returns where each list begins among the flattened values, and where the last one ends."""
    return np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())).astype(int)


def merged(numbers: np.ndarray, facts: pd.DataFrame) -> np.ndarray:
    """Numbers the rows anew. Two share a number if they did before, or if their facts agree."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and few runs have several seeds

    count = len(numbers)
    groups = facts.groupby(list(facts.columns)).ngroup().to_numpy()
    links = coo_array((np.ones(count), (numbers, count + groups)), (2 * count, 2 * count))
    return csgraph.connected_components(links, directed=False)[1][numbers]
