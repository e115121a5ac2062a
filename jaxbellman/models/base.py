"""The interface between models and solvers.

A model object is in one of two modes. A user's model has the user's numbers as its only leaves, so
it is an ordinary pytree that an optimizer may update. `validate` checks those leaves and returns
the validated model, which also has what solvers need: normalized rows, expected rewards and
rounding counts. The constructor caches that result outside the pytree, so flattening drops it.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree
lazy from scipy.sparse import csr_array, vstack

from jaxbellman._backend.arrays import get_unit_roundoff
from jaxbellman._backend.platform import prevent_fusion
from jaxbellman._backend.tracing import evaluate_if_concrete, get_array_namespace, is_traced
from jaxbellman.errors import ModelError
from jaxbellman.linalg.operator import Entries, TransitionOperator
from jaxbellman.models.choice import average_actions, find_first_maximum, select_actions
from jaxbellman.models.fields import (
    Fields,
    copy_parameters,
    merge_changes,
    negate_available,
    put_on_device,
)
from jaxbellman.models.labels import Labels
from jaxbellman.models.rounding import CAST_TERMS, CheckedArray, Rounding, compute_cancellation
from jaxbellman.models.rows import MAX_SUM_DEVIATION
from jaxbellman.models.sampling import Sampler, sample_index
from jaxbellman.models.structure import ModelStructure
from jaxbellman.models.table import TransitionTable
from jaxbellman.models.tabular import TerminalRewards, check_table, read_terminal_values
from jaxbellman.models.validation import (
    ArrayInput,
    Checks,
    as_array,
    describe_invalid_row,
    infer_float_dtype,
    is_distribution,
)
lazy from jaxbellman.models.mixture import Mixture

type Discount = Float[ArrayLike, ""] | Float[Array, " S"]
type Policy = Int[Array, " S"] | Float[Array, "S A"]
# (probabilities, next values, values of the source states) -> terms, elementwise
type TermFunction = Callable[[Array, Array, Array], tuple[Array, ...]]

# Keys of `__dict__` that are not fields. Only a user's model has them.
_IS_INPUT, _CACHE = "_is_input", "_validated"
_REWARD_FIELDS = ("rewards", "outcome_rewards", "pair_rewards", "terminal_values")


class MDP(ABC):
    """A finite Markov decision process with S states and A actions, and a pytree.

    To add a form, subclass this, name its arrays in `parameter_fields`, pass them to `__init__` by
    keyword, and implement `compute_expected_values`. See docs/models.md.

    Args:
        rewards: (S, A). A reward of -inf marks an unavailable action.
        mask: (S, A), true where an action is available.
        terminal: (S,), true where the process ends, with value 0.
        fields: a value for each name in `parameter_fields` and `static_fields`.

    Attributes:
        labels: the names of states and actions, if any.
        nonterminal_mask: (S,) 0 at terminal states and 1 elsewhere. Validated models only.
        rounding: the error counts of the model's arithmetic. Validated models only.
    """

    parameter_fields: ClassVar[tuple[str, ...]] = ()
    static_fields: ClassVar[tuple[str, ...]] = ()

    # The children and the static fields: of a user's model, and of a validated model.
    _input_arrays: ClassVar[tuple[str, ...]] = (
        *("rewards", "outcome_rewards", "mask_sign", "terminal_sign", "labels"),
    )
    _input_static: ClassVar[tuple[str, ...]] = ("terminal_rewards",)
    _arrays: ClassVar[tuple[str, ...]] = ("rewards", "nonterminal_mask", "rounding", "labels")
    _static: ClassVar[tuple[str, ...]] = ()
    # Whether float32 rows sum to 1 within a few roundings, whatever their length.
    _has_accurate_row_sums: ClassVar[bool] = False

    labels: Labels | None = None
    outcome_rewards: Float[Array, "..."] | None = None
    terminal_rewards: TerminalRewards = None
    mask_sign: Float[Array, "S A"]
    terminal_sign: Float[Array, " S"]
    nonterminal_mask: Float[Array, " S"]
    rounding: Rounding

    def __init__(
        self,
        rewards: ArrayInput,
        *,
        mask: ArrayInput | None = None,
        terminal: ArrayInput | None = None,
        **fields: PyTree,
    ) -> None:
        if set(fields) != {*self.parameter_fields, *self.static_fields}:
            raise ModelError(
                f"{type(self).__name__} must pass {[*self.parameter_fields, *self.static_fields]} "
                f"to MDP.__init__, not {list(fields)}."
            )
        self._initialize(Checks(), rewards=rewards, mask=mask, terminal=terminal, **fields)

    def __init_subclass__(cls) -> None:
        def extend(fields: tuple[str, ...], declaration: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys((*cls.__dict__.get(declaration, ()), *fields)))

        cls._input_arrays = extend(cls._input_arrays, "parameter_fields")
        cls._input_static = extend(cls._input_static, "static_fields")
        cls._arrays = extend(cls._arrays, "parameter_fields")
        cls._static = extend(cls._static, "static_fields")
        modes = {False: (cls._arrays, cls._static), True: (cls._input_arrays, cls._input_static)}

        def flatten(mdp: MDP) -> tuple[list[PyTree], tuple[Hashable, ...]]:
            get = mdp.__dict__.get
            arrays, static = modes[is_input := get(_IS_INPUT, False)]
            return list(map(get, arrays)), (is_input, *map(get, static))

        def flatten_with_keys(mdp: MDP) -> tuple[list[PyTree], tuple[Hashable, ...]]:
            children, metadata = flatten(mdp)
            keys = map(jax.tree_util.GetAttrKey, modes[bool(metadata[0])][0])
            return list(zip(keys, children, strict=True)), metadata

        def unflatten(metadata: tuple[Hashable, ...], children: Iterable[PyTree]) -> MDP:
            arrays, static = modes[bool(metadata[0])]
            mdp = object.__new__(cls)
            names = _IS_INPUT, *static, *arrays
            mdp.__dict__.update(zip(names, (*metadata, *children), strict=True))
            return mdp

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    # The interface of a user's model.

    @property
    def num_states(self) -> int:
        return self._state_array.shape[-1]

    @property
    def num_actions(self) -> int:
        return self.__dict__["mask_sign" if "mask_sign" in self.__dict__ else "rewards"].shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self._state_array.dtype

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of a stack of models, as `jax.vmap` returns it."""
        return self._state_array.shape[:-1]

    @property
    def rewards(self) -> Float[Array, "S A"]:
        """Expected rewards: -inf at unavailable actions, and the value at a terminal state."""
        stored = self.__dict__.get("rewards")
        return self._read_validated(type(self)._compute_rewards) if stored is None else stored

    @property
    def mask(self) -> Bool[Array, "S A"]:
        """Whether each action is available."""
        return self._read_validated(attrgetter("rewards")) > -jnp.inf

    @property
    def terminal(self) -> Bool[Array, " S"]:
        if "terminal_sign" in self.__dict__:
            return self.terminal_sign > 0
        return self._read_validated(attrgetter("nonterminal_mask")) == 0

    def validate(self) -> Self:
        """Check the leaves as the constructor does, and return the model that solvers use.

        It costs nothing for a model that came straight from a constructor.

        Raises:
            ModelError: for invalid concrete leaves. Traced ones clear `is_valid` instead.
        """
        if not self.__dict__.get(_IS_INPUT):
            return self
        if (validated := self.__dict__.get(_CACHE)) is None:
            validated = self._rebuild({}).validate()
            # A tracer could outlive its trace, and a NumPy leaf could be changed in place.
            if not is_traced(self) and all(isinstance(x, Array) for x in jax.tree.leaves(self)):
                self.__dict__[_CACHE] = validated
        return validated

    def replace(self, **changes: PyTree) -> Self:
        """Return a checked copy in which some of the constructor's arguments have new values.

        Args:
            changes: arguments by name, which may be traced. Every form but `FunctionalMDP` takes
                `rewards` of shape (S, A), and `mask`.

        Raises:
            ModelError: as the constructor does.

        Example:
            >>> mdp = jb.DenseMDP([[[1.0]]], [[1.0]])
            >>> mdp.replace(rewards=2 * mdp.rewards).rewards.tolist()
            [[2.0]]
        """
        if not self.__dict__.get(_IS_INPUT):
            raise ModelError(f"{self!r} has no constructor arguments. Replace those of its source.")
        result = self._rebuild(changes)
        if result.labels and (result.num_states, result.num_actions) != self._shape:
            raise ModelError(f"A model with labels must keep its shape {self._shape}.")
        return result

    def with_terminal_values(self, values: ArrayInput) -> Self:
        """Return a checked copy whose terminal states have these (S,) values."""
        return self.replace(terminal_values=values)

    def with_labels(self, states: Sequence[Hashable], actions: Sequence[Hashable]) -> Self:
        """Return the same model with S distinct state labels and A distinct action labels.

        Example:
            >>> jb.DenseMDP([[[1.0]]], [1.0]).with_labels(["home"], ["stay"]).labels.states
            ('home',)
        """
        labels = Labels(states, actions)
        for kind, names, size in (
            ("state", labels.states, self.num_states),
            ("action", labels.actions, self.num_actions),
        ):
            if len(names) != size or len(set(names)) != size:
                raise ModelError(f"The model needs {size} different {kind} labels.")
        return self.attach_labels(labels)

    def attach_labels(self, labels: Labels | None) -> Self:
        """Return the same model with `labels`, which are not checked."""
        return self._map_modes(lambda mdp: mdp._replace(labels=labels))

    def drop_labels(self) -> Self:
        """Return the model without labels, so that new labels compile nothing."""
        return self.attach_labels(None) if self.labels else self

    def negate_rewards(self) -> Self:
        """Return the model with negated rewards and terminal values, to minimize costs.

        Unavailable actions stay unavailable.
        """
        with evaluate_if_concrete(self):
            return self._map_modes(lambda mdp: mdp._replace(**mdp._negate_fields()))

    def table(self, outcomes: bool = True) -> TransitionTable:
        """Export a concrete model to the host, with one sparse row for each available pair.

        Args:
            outcomes: whether to keep rewards that were given per outcome. A successor may then
                repeat within a row.
        """
        mdp = self.validate()
        with evaluate_if_concrete():
            states, actions, rewards, terminal_values = mdp._list_pairs()
            listed = mdp._list_outcomes(states, actions) if outcomes else None
            rows, outcome_rewards = listed or (mdp._export_rows(states, actions).tocsr(), None)
        if outcome_rewards is None:
            rows.sum_duplicates()
        else:
            outcome_rewards = outcome_rewards[rows.data != 0]
        rows.eliminate_zeros()
        terminal = np.asarray(mdp.nonterminal_mask) == 0
        return TransitionTable(
            states, actions, rows, rewards, terminal, terminal_values, outcome_rewards
        )

    # What a form implements. Only `compute_expected_values` has no default.

    @abstractmethod
    def compute_expected_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σₜ P(t | s, a) × values[t]: linear in `values`, and finite in every entry."""

    def check_parameters(self, checks: Checks) -> None:  # noqa: B027
        """Call `checks.require(condition, describe)` so that no probability can be negative."""

    @property
    def max_successors(self) -> int:
        """The largest number of terms that `compute_expected_values` adds for one pair."""
        return self.num_states

    @property
    def structure(self) -> ModelStructure:
        return ModelStructure(self.num_states, self.num_actions, self.dtype)

    def restrict(self, policy: Policy) -> MDP:
        """The one-action model that follows (S,) available actions or (S, A) probabilities."""
        return Mixture.from_policy(self, policy)

    def build_sampler(self) -> Sampler:
        """Return `sample(state, action, key) -> (successor, reward)`, for an available action.

        This default makes a pass over the model for each sample.
        """
        rewards = self.rewards

        def sample(state: Array, action: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
            return sample_index(self._compute_row(state, action), key), rewards[state, action]

        return sample

    def sum_over_outcomes(
        self,
        compute_terms: TermFunction,
        values: Float[Array, " S"],
        action_weights: Float[Array, "S A"] | None = None,
    ) -> tuple[Float[Array, "S A"], ...]:
        """Sum each of `compute_terms(probabilities, next_values, state_values)` over outcomes.

        The sums may be taken in any order. See `ModelStructure.has_outcomes`. A form that `Mixture`
        wraps also takes `action_weights`, which multiply the normalized probabilities. A form that
        can be sharded also takes `state_values`, the values of one part's own states.
        """
        raise NotImplementedError

    def sum_over_actions(
        self, compute_terms: Callable[..., Float[Array, "N C"]], values: Float[Array, " S"]
    ) -> Float[Array, "S C"]:
        """Sum `compute_terms(actions, rewards, expected_values, nonterminal_mask)` over actions.

        The arguments are vectors over pairs, so no (S, A) table is stored. The terms of an
        unavailable pair must be 0.
        """

        def compute_action_terms(action: Array | int) -> Array:
            actions = jnp.full(self.num_states, action, jnp.int32)
            chain = self.restrict(actions)
            expected = chain.compute_expected_values(values)[:, 0]
            return compute_terms(actions, chain.rewards[:, 0], expected, self.nonterminal_mask)

        zeros = jnp.zeros_like(jax.eval_shape(compute_action_terms, 0))
        return lax.fori_loop(0, self.num_actions, lambda a, x: x + compute_action_terms(a), zeros)

    def describe_entries(self, action_weights: Float[Array, "S A"]) -> Entries | None:
        """Describe the matrix Σₐ `action_weights[s, a]` P[s, a], as `structure.layout` promises.

        A form that `Mixture` does not wrap is asked only once it is restricted to one action.
        """
        return None

    def truncate_rare_events(self) -> Self:
        """A faster model for the search, which has no derivative.

        Its backups omit only what `rounding` covers, but its policy operator may omit more.
        """
        return self

    # The interface of a validated model.

    @property
    def is_valid(self) -> Bool[CheckedArray, ""]:
        """False if the model's traced input failed its checks."""
        terms = self.rounding.terms
        return ~jnp.isnan(terms) if is_traced(terms) else ~np.isnan(np.asarray(terms))

    def add_state_rewards(self, bonus: Float[Array, " S"]) -> MDP:
        """The model with `bonus[s]` added to each expected reward at state s."""
        return self._replace(rewards=self.rewards + bonus[:, None], outcome_rewards=None)

    def compute_discount_weights(self, discount: Discount) -> Float[Array, " S"]:
        """The weights on the next value: the discount, and 0 at terminal states."""
        return lax.stop_gradient(self.nonterminal_mask) * discount

    def compute_q_values(
        self, values: Float[Array, " S"], discount: Discount
    ) -> Float[Array, "S A"]:
        weights = self.compute_discount_weights(discount)
        return self.rewards + weights[:, None] * self.compute_expected_values(values)

    def compute_greedy_values(
        self, values: Float[Array, " S"], discount: Discount, tie_scale: Array | float = 0.0
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        """Each state's largest Q-value, and the lowest action that ties with it."""
        # If the actions are unused, XLA fuses the gathers into the maximum, at twice the cost.
        return find_first_maximum(
            prevent_fusion(self.compute_q_values(values, discount)), tie_scale
        )

    def compute_policy_values(
        self, values: Float[Array, " S"], discount: Discount, actions: Int[Array, " S"]
    ) -> Float[Array, " S"]:
        """The Q-values of available `actions`."""
        return select_actions(self.compute_q_values(values, discount), actions)

    def build_policy_operator(self, weights: Float[Array, " S"]) -> TransitionOperator:
        """Return diag(`weights`) P, for the transition matrix P of a one-action model."""

        def matvec(vector: Array) -> Array:
            return weights * self.compute_expected_values(vector)[:, 0]

        entries = self.describe_entries(weights[:, None])
        return TransitionOperator.from_matvec(matvec, weights, entries)

    # Construction. A form overrides `_build`, and `_get_arguments` if it has other leaves.

    def _build(self, checks: Checks, **arguments: Any) -> tuple[Fields, Fields]:
        """Check the constructor's arguments.

        Returns:
            The fields of the user's model, and those in which the validated model differs.
        """
        fields = {name: arguments.pop(name) for name in self.static_fields}
        parameters = {name: arguments.pop(name) for name in self.parameter_fields}
        dtype = infer_float_dtype(arguments["rewards"], *jax.tree.leaves(parameters))
        shape = as_array(arguments["rewards"], "rewards").shape
        if len(shape) != 2:
            raise ModelError(f"rewards must have shape (S, A), not {shape}.")
        table = check_table(checks, shape, dtype, None, **arguments)
        fields |= table.inputs | copy_parameters(parameters, dtype)
        with jax.ensure_compile_time_eval():
            unchecked = self._from_validated_fields(**(fields | table.derived))
            unchecked.check_parameters(checks)
            totals = lax.stop_gradient(unchecked.compute_expected_values(jnp.ones(shape[0], dtype)))
        if totals.shape != shape or totals.dtype != dtype:
            raise ModelError(
                f"compute_expected_values must return {dtype} of shape {shape}, not "
                f"{totals.dtype} of shape {totals.shape}."
            )
        xp = get_array_namespace(totals, table.is_used)
        totals = xp.where(table.is_used, xp.asarray(totals), 1)
        checks.require(
            is_distribution(totals),
            lambda *i: describe_invalid_row(checks.format_state(*i), totals[i], 0),
        )
        # These rows are not normalized, so their distance from 1 counts as an error.
        deviation = xp.max(abs(totals - 1)) / get_unit_roundoff(dtype)
        terms = deviation + 2 * (unchecked.max_successors + CAST_TERMS + 1)
        rounding = table.derived["rounding"] + Rounding(terms, entry_terms=terms)
        return fields, table.derived | {"rounding": rounding}

    def _get_arguments(self, checks: Checks, changes: Mapping[str, Any]) -> Fields:
        """The arguments of `_build` that this model's leaves stand for, with `changes`."""
        stored = self.__dict__["rewards"] if self.outcome_rewards is None else self.outcome_rewards
        arguments = {name: self.__dict__[name] for name in self.parameter_fields}
        arguments |= {name: self.__dict__[name] for name in self.static_fields}
        arguments |= {
            "rewards": stored,
            "mask": checks.decode_flags(self.mask_sign, "mask_sign"),
            "terminal": (terminal := checks.decode_flags(self.terminal_sign, "terminal_sign")),
            "terminal_values": None,
        }
        rewards = as_array(changes.get("rewards", stored), "rewards")
        if self.terminal_rewards == "explicit" and rewards.ndim == 3:
            rewards = as_array(stored, "rewards")
        elif rewards.ndim != 2 or not self.terminal_rewards or len(rewards) != len(terminal):
            return merge_changes(checks, arguments, changes)
        values = read_terminal_values(rewards)
        if self.terminal_rewards == "explicit":
            values = get_array_namespace(terminal, values).where(terminal, values, 0)
        return merge_changes(checks, arguments | {"terminal_values": values}, changes)

    def _initialize(self, checks: Checks, **arguments: Any) -> Self:
        """Make this blank object the user's model of `arguments`, and cache its validation."""
        inputs, derived = self._build(checks, **arguments)
        rounding = derived["rounding"].astype(derived["nonterminal_mask"].dtype)
        if (is_valid := checks.valid) is not True:
            rounding = rounding._replace(terms=jnp.where(is_valid, rounding.terms, jnp.nan))
        inputs, derived = inputs | {"labels": checks.labels}, derived | {"rounding": rounding}
        names = [name for name in self._input_arrays if name != "labels"]
        arrays = (
            {name: inputs[name] for name in names},
            {name: derived[name] for name in self._arrays if name in derived},
        )
        for fields, placed in zip((inputs, derived), put_on_device(arrays), strict=True):
            fields.update(placed)
        fields = inputs | derived
        validated = self._from_validated_fields(
            **{name: fields[name] for name in self._arrays + self._static}
        )
        self.__dict__.update(inputs, **{_IS_INPUT: True, _CACHE: validated})
        return self

    def _rebuild(self, changes: Mapping[str, Any]) -> Self:
        if self.batch_shape:
            raise ModelError("This is a batch of models. Apply the function to it with jax.vmap.")
        checks = Checks(self.labels, from_leaves=True)
        result = object.__new__(type(self))._initialize(
            checks, **self._get_arguments(checks, changes)
        )
        if result.terminal_rewards == "explicit" and "terminal_values" not in changes:
            result.__dict__["terminal_rewards"] = self.terminal_rewards
        if changes and "terminal_sign" in result.__dict__ and is_traced(is_valid := checks.valid):
            # A corrupt flag has no other trace in the new leaves.
            result.__dict__["terminal_sign"] = jnp.where(is_valid, result.terminal_sign, 0)
        return result

    @classmethod
    def _from_validated_fields(cls, **fields: Any) -> Self:
        """A validated model with these fields, which the caller vouches for."""
        mdp = object.__new__(cls)
        mdp.__dict__.update(fields)
        return mdp

    def _replace(self, **fields: Any) -> Self:
        """A copy in the same mode, without checks and without the cached validation."""
        mdp = self._from_validated_fields(**(self.__dict__ | fields))
        mdp.__dict__.pop(_CACHE, None)
        return mdp

    def _map_modes(self, transform: Callable[[Self], Self]) -> Self:
        """Apply `transform` to this model and to its cached validation."""
        result = transform(self)
        if (validated := self.__dict__.get(_CACHE)) is not None:
            result.__dict__[_CACHE] = transform(validated)
        return result

    def _read_validated(self, read: Callable[[Self], Array]) -> Array:
        """`read(validated model)`, for each member of a stack."""

        def read_member(mdp: Self) -> Array:
            return read(mdp.validate())

        if not self.batch_shape:
            return read_member(self)
        for _ in self.batch_shape:
            read_member = jax.vmap(read_member)
        return read_member(self)

    @property
    def _state_array(self) -> Array | jax.ShapeDtypeStruct:
        """An array with the model's dtype and the shape (*batch, S)."""
        fields = self.__dict__.get(_CACHE, self).__dict__
        return fields["terminal_sign" if fields.get(_IS_INPUT) else "nonterminal_mask"]

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_states, self.num_actions

    def _compute_rewards(self) -> Float[Array, "S A"]:
        """`rewards` of a validated model. A form that does not store them overrides this."""
        return self.__dict__["rewards"]

    def _negate_fields(self) -> Fields:
        return {
            name: value.negate_rewards() if isinstance(value, MDP) else negate_available(value)
            for name, value in self.__dict__.items()
            if value is not None
            and (name in _REWARD_FIELDS or isinstance(value, MDP) and name != _CACHE)
        }

    # Restriction and export.

    def _restrict_fields(self, policy: Policy) -> Fields:
        """The fields that all forms share, for the model restricted to `policy`."""
        rewards = (
            select_actions(self.rewards, policy)
            if policy.ndim == 1
            else average_actions(self.rewards, policy)
        )
        return {
            "rewards": rewards[:, None],
            "outcome_rewards": None,
            "nonterminal_mask": self.nonterminal_mask,
            "rounding": self._restrict_rounding(policy),
            "labels": None,
        }

    def _restrict_rounding(self, policy: Policy) -> Rounding:
        if policy.ndim == 1:
            return self.rounding
        rewards, policy, rounding = lax.stop_gradient((self.rewards, policy, self.rounding))
        cancelled = compute_cancellation(
            average_actions(rewards, policy), average_actions(abs(rewards), policy)
        )
        action_count = jnp.max(jnp.sum(policy > 0, axis=1)).astype(self.dtype)
        mixing = 2 * action_count + 2
        # The error of a row's sum is common to that row, but not to a mixture of rows.
        sum_terms = rounding.terms
        if self._has_accurate_row_sums and self.dtype == np.float32:
            growth = 2 * get_unit_roundoff(self.dtype) * rounding.terms**2
            sum_terms = jnp.minimum(
                sum_terms, MAX_SUM_DEVIATION + 1 + rounding.entry_terms + growth
            )
        terms = rounding.terms
        if (length := self._mixed_row_length) is not None:
            terms = jnp.minimum(action_count * terms, length + sum_terms + 2)
        counts = rounding + Rounding(0.0, mixing, cancelled, mixing + sum_terms)
        return counts._replace(terms=terms + mixing)

    @property
    def _mixed_row_length(self) -> int | None:
        """The most entries in one state's row, if `restrict` merges the rows of its actions."""
        return None

    def _compute_row(self, state: Array, action: Array) -> Float[Array, " S"]:
        read_pair = jax.grad(lambda values: self.compute_expected_values(values)[state, action])
        return read_pair(jnp.zeros_like(self.nonterminal_mask))

    def _list_pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The states, actions and rewards of the available pairs, and the terminal values."""
        rewards, terminal = np.asarray(self.rewards), np.asarray(self.nonterminal_mask) == 0
        pairs = np.flatnonzero((rewards > -np.inf) & ~terminal[:, None])
        states = pairs // rewards.shape[1]
        actions = pairs - states * rewards.shape[1]
        return states, actions, rewards.take(pairs), np.where(terminal, rewards[:, 0], 0)

    def _export_rows(
        self, states: Int[np.ndarray, " R"], actions: Int[np.ndarray, " R"]
    ) -> csr_array:
        """The transitions of these pairs, in new arrays."""
        compute_rows = jax.jit(jax.vmap(self._compute_row))
        step = min(max(2**22 // (self.num_states * self.num_actions), 1), max(states.size, 1))
        indices = np.arange(states.size + -states.size % step).reshape(-1, step) % max(
            states.size, 1
        )
        blocks = [csr_array(np.asarray(compute_rows(states[i], actions[i]))) for i in indices]
        empty = csr_array((0, self.num_states), dtype=self.dtype)
        return vstack([empty, *blocks], format="csr")[: states.size]

    def _list_outcomes(
        self, states: Int[np.ndarray, " R"], actions: Int[np.ndarray, " R"]
    ) -> tuple[csr_array, Float[np.ndarray, " E"]] | None:
        """The unmerged rows and the reward of each entry, if rewards were given per outcome."""
        return None

    # Python protocols.

    def __setattr__(self, name: str, value: object) -> None:
        if self.__dict__.get(_IS_INPUT):
            raise AttributeError(f"A model is immutable. Use mdp.replace({name}=...).")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: value for name, value in self.__dict__.items() if name != _CACHE}
        return _restore_model, (type(self), fields)

    def __copy__(self) -> Self:
        return self._from_validated_fields(**self.__dict__)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def __repr__(self) -> str:
        try:
            sizes = f"{self.num_states} states, {self.num_actions} actions, {self.dtype}"
        except AttributeError, IndexError, KeyError, TypeError:  # The leaves need not be arrays.
            return object.__repr__(self)
        return f"{type(self).__name__}({sizes})"


def _restore_model(form: type[MDP], fields: Fields) -> MDP:
    return form._from_validated_fields(**fields)
