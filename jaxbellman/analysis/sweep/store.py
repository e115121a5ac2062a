"""The directory from which an interrupted sweep resumes.

Each block is an uncompressed .npz of `version`, a digest of the sweep's `settings`, the block's
converged `points` and their results. Version 2 adds `format`, and the `digests` of every point's
model: a point is reused only if its model is the same bit for bit. Version 1 identifies only three
models of a block, approximately, so its values serve only as warm starts.
"""

import json
import os
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from jax.experimental.multihost_utils import process_allgather

from jaxbellman.analysis.sweep.result import Block, PointResults
from jaxbellman.analysis.sweep.spec import Overrides, SweepSpec
from jaxbellman.models.arguments import Index, Label
from jaxbellman.solvers.checkpointing import ArchiveFormat
from jaxbellman.solvers.result import BaseSolution

_DIGEST_BYTES = 16


class BlockStore:
    """The blocks of one sweep on disk. A block of another model is ignored, and never replaced."""

    def __init__(self, directory: str | os.PathLike[str], spec: SweepSpec) -> None:
        self.directory, self.spec = Path(directory).expanduser(), spec
        advice = f"To start again, remove {self.directory} or choose another directory."
        self.format = ArchiveFormat("sweep block", 2, advice)
        settings = (
            spec.solver,
            spec.grids,
            sorted(spec.fixed.items()),
            spec.derivatives,
            spec.states,
        )
        text = json.dumps(settings, default=_convert_to_json, skipkeys=True)
        self.settings = sha256(text.encode()).hexdigest()
        self.directory.mkdir(parents=True, exist_ok=True)

    def read_blocks(self) -> Iterator[Block]:
        """Yield the stored points whose models are unchanged, and collect the warm starts."""
        for path in sorted(self.directory.glob("block-*.npz")):
            with self.format.open(path) as archive:
                if str(archive["settings"]) != self.settings:
                    reason = "is from a sweep with other grids or settings"
                    raise self.format.create_error(path, reason)
                points = archive["points"]
                if archive["version"] == 1:
                    if self.spec.states is None:
                        self.spec.warm_starts.update(
                            zip(points.tolist(), archive["values"], strict=True)
                        )
                    continue
                digests = archive["digests"]
                results = PointResults(*(archive[field] for field in PointResults._fields))
            try:
                is_current = (self._compute_digests(points) == digests).all(axis=1)
                if not is_current.any():
                    continue
                labels = self.spec.get_labels(self.spec.build_model(points[is_current][-1]))
            except Exception:  # The builder now fails. Solving these points again reports why.
                continue
            yield Block(points[is_current], results.select(is_current), labels)

    def write_block(self, block: Block) -> None:
        digests = self._compute_digests(block.points)
        name = f"block-{block.points[0]:08}-{sha256(digests).hexdigest()[:16]}.npz"
        arrays = {"settings": np.array(self.settings), "points": block.points, "digests": digests}
        self.format.write(self.directory / name, arrays | block.results._asdict())

    def _compute_digests(self, points: np.ndarray) -> np.ndarray:
        """Hash each point's model, and its derivatives with respect to the builder's parameters."""
        spec = self.spec
        keys = spec.get_group_keys(points, spec.builder_names)
        _, first_rows, model_indices = np.unique(keys, return_index=True, return_inverse=True)
        # The settings' digest abbreviates mappings, such as a policy by state.
        arguments = spec.get_arguments(points[0])
        options = [arguments[name] for name in sorted(spec.solver_names)]
        common = sha256(repr([list(x.items()) for x in options if hasattr(x, "items")]).encode())

        def get_leaves(overrides: Overrides) -> list[Array]:
            mdp = spec.build_model(points[0], overrides)
            leaves, structure = jax.tree.flatten(mdp.drop_labels())
            common.update(repr((structure, spec.get_kept_indices(mdp).tolist())).encode())
            return [
                jax.random.key_data(x) if _has_dtype(x, jax.dtypes.prng_key) else x for x in leaves
            ]

        def get_leaves_and_derivatives(overrides: Overrides) -> list[Array]:
            def get_floats(parameters: Overrides) -> list[Array]:
                return [
                    x
                    for x in get_leaves({**overrides, **parameters})
                    if _has_dtype(x, jnp.floating)
                ]

            names = [name for name in spec.derivatives if name in spec.builder_names]
            parameters = spec.get_parameters(points[0], overrides, names)
            derivatives = jax.jacfwd(get_floats)(parameters) if names else []
            return get_leaves(overrides) + jax.tree.leaves(derivatives)

        if first_rows.size == 1:
            arrays = [_copy_to_host(leaf)[None] for leaf in get_leaves_and_derivatives({})]
        else:
            names = [
                name
                for name in spec.builder_names & spec.grids.keys()
                if np.ptp(spec.get_grid_indices(points, name))
            ]
            overrides = spec.get_grid_values(points[first_rows], names)
            arrays = list(map(_copy_to_host, jax.vmap(get_leaves_and_derivatives)(overrides)))
        common.update(repr([(array.dtype, array.shape[1:]) for array in arrays]).encode())
        digests = np.empty((first_rows.size, _DIGEST_BYTES), np.uint8)
        for row in range(first_rows.size):
            digest = common.copy()
            for array in arrays:
                digest.update(array[row].tobytes())
            digests[row] = np.frombuffer(digest.digest(), np.uint8, _DIGEST_BYTES)
        return digests[model_indices]


def _has_dtype(leaf: Array, kind: type) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, kind)


def _copy_to_host(leaf: Array) -> np.ndarray:
    is_local = getattr(leaf, "is_fully_addressable", True)
    return np.asarray(leaf if is_local else process_allgather(leaf, tiled=True))


def _convert_to_json(entry: object) -> object:
    """Describe a setting in a way that is the same in every process."""
    if isinstance(entry, np.ndarray | np.generic | jax.Array):
        return np.shape(entry), str(entry.dtype), sha256(np.asarray(entry).tobytes()).hexdigest()
    if isinstance(entry, BaseSolution | Index | Label):
        return type(entry).__name__, jax.tree.leaves(entry)
    if isinstance(entry, partial):
        return entry.func, entry.args, entry.keywords
    if type(entry).__repr__ is object.__repr__ or callable(entry):
        return getattr(entry, "__qualname__", type(entry).__qualname__)
    return repr(entry)
