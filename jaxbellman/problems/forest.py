"""When to cut a forest that may burn."""

import numpy as np

from jaxbellman._backend.tracing import get_array_namespace
from jaxbellman.models.base import MDP
from jaxbellman.models.sparse import SparseMDP
from jaxbellman.problems.parameters import (
    Scalar,
    check_count,
    stack_scalars,
    with_standard_promotion,
)


@with_standard_promotion
def forest(
    ages: int = 3, fire: Scalar = 0.1, wait_reward: Scalar = 4, cut_reward: Scalar = 2
) -> MDP:
    """Wait, and the forest ages unless a fire resets it; or cut it, which also resets it.

    Args:
        ages: the number of states.
        fire: the probability of a fire in a period of waiting.
        wait_reward: the reward for waiting at the greatest age. At other ages it is 0.
        cut_reward: the reward for cutting at the greatest age. It is 0 at age 0, and otherwise 1.

    Returns:
        A `SparseMDP` with the actions "wait" and "cut".

    Example:
        >>> round(float(jb.solve(jb.problems.forest(), 0.9).values[0]), 3)
        26.244
    """
    check_count(ages, "ages", 2)
    xp, age = get_array_namespace(fire, wait_reward, cut_reward), np.arange(ages)
    successors = np.zeros((ages, 2, 2), int)
    successors[:, 0, 1] = np.minimum(age + 1, ages - 1)
    probabilities = xp.broadcast_to(xp.asarray([[fire, 1 - fire], [1, 0]]), successors.shape)
    final_rewards = stack_scalars(wait_reward=wait_reward, cut_reward=cut_reward)
    earlier_rewards = np.stack([0 * age, age > 0], axis=1)
    rewards = xp.where(age[:, None] == ages - 1, final_rewards[None], earlier_rewards)
    return SparseMDP(successors, probabilities, rewards).with_labels(range(ages), ["wait", "cut"])
