"""Grouping embeddings by similarity, in memory that is linear in their number."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import fcluster, leaves_list, ward
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import KMeans

_MAX_BLOCK_SIZE = 1000  # Ward's method needs the distance of every pair in a block
# The height at which the dendrogram is cut, in median nearest-neighbor distances. That unit is
# independent of the backbone. A larger value gives fewer groups, and more of them mix classes.
_CUT_HEIGHT = 2.0


def group_embeddings(embeddings: np.ndarray) -> list[list[int]]:
    """Return the row indices of each group of `embeddings`. Similar groups are adjacent."""
    # Copies of a photo would reduce the nearest-neighbor distance to 0.
    vectors, vector_indices = np.unique(embeddings.round(4), axis=0, return_inverse=True)
    rows_by_vector: list[list[int]] = [[] for _ in vectors]
    for row, vector_index in enumerate(vector_indices.tolist()):
        rows_by_vector[vector_index].append(row)
    groups = []
    for block in _split_into_blocks(vectors, np.arange(len(vectors))):
        for cluster in _cluster_block(vectors[block]):
            groups.append([row for index in block[cluster] for row in rows_by_vector[index]])
    return groups


def _split_into_blocks(vectors: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Bisect `indices` by k-means until each block has at most `_MAX_BLOCK_SIZE` of them."""
    if len(indices) <= _MAX_BLOCK_SIZE:
        yield indices
        return
    sides = KMeans(2, random_state=0).fit_predict(vectors[indices])
    for side in (0, 1):
        yield from _split_into_blocks(vectors, indices[sides == side])


def _cluster_block(vectors: np.ndarray) -> list[list[int]]:
    if len(vectors) < 2:
        return [[index] for index in range(len(vectors))]
    distances = pdist(vectors)
    nearest_distances = np.partition(squareform(distances), 1, axis=1)[:, 1]
    dendrogram = ward(distances)
    labels = fcluster(dendrogram, _CUT_HEIGHT * np.median(nearest_distances), "distance")
    clusters: dict[int, list[int]] = {}
    for index in leaves_list(dendrogram).tolist():
        clusters.setdefault(labels[index], []).append(index)
    return list(clusters.values())
