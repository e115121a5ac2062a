"""The order and the aggregates of a graph."""

import numpy as np

from experiments.benchmark import families
from jaxbellman.graph.summary import summarize_graph


def test_states_are_ordered_by_distance_to_the_goal():
    labels = np.random.default_rng(0).permutation(50)
    successors = np.empty(50, np.int32)
    successors[labels] = labels[np.maximum(np.arange(50) - 1, 0)]
    summary = summarize_graph(np.arange(51), successors)
    assert summary.reaching_count == 50 and summary.order.tolist() == labels.tolist()


def test_aggregates_of_a_shuffled_grid_form_a_band():
    successors = families.build_tandem(60).shuffle_states().successors.reshape(3600, -1)
    aggregation = summarize_graph(np.arange(3601) * 16, successors.ravel()).aggregation
    indices, bandwidth = (
        aggregation.indices,
        aggregation.layout.bandwidths[aggregation.bandwidth_index],
    )
    assert 100 < aggregation.count <= aggregation.layout.get_max_size(bandwidth)
    assert np.abs(indices[successors] - indices[:, None]).max() < bandwidth
