"""Resolves a config's problem, file, environment or function to a model builder."""

import inspect
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial, wraps
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import jax
lazy import gymnasium

import jaxbellman as jb
from jaxbellman.cli import screen
from jaxbellman.cli.config import Config
from jaxbellman.cli.labels import get_labels
from jaxbellman.errors import ModelError
from jaxbellman.models.base import MDP
from jaxbellman.models.names import check_names
lazy from jaxbellman.io.files import ModelFile, read_model_file

type Builder = Callable[..., MDP]

_MAX_LISTED_STATES = 40


def get_problems(name: str | None = None) -> dict[str, Builder]:
    """Return the builders in `jaxbellman.problems`, or only the one called `name`."""
    members = {key: getattr(jb.problems, key) for key in jb.problems.__all__}
    builders: dict[str, Builder] = {
        key: member for key, member in members.items() if inspect.isfunction(member)
    }
    if name is None:
        return builders
    check_names([name], builders, "problem")
    return {name: builders[name]}


class ModelSource:
    """The builder of a config's model, to be solved at `discounts`.

    Attributes:
        build: the builder with the config's parameters bound. It raises only `ModelError`.
        initial_state: the label of the initial state, once a file that declares one has been read.
    """

    def __init__(self, config: Config, discounts: Sequence[object]) -> None:
        self._config, self._discounts, self._reported_notes = config, discounts, set[str]()
        self.initial_state: Hashable | None = None
        function, source_path = self._resolve_function()
        parameters = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in config.parameters.keys() & Config.model_fields.keys() - parameters.keys():
                raise ModelError(
                    f"{name} is not a parameter. Set it above the heading [parameters]."
                )
            check_names(config.parameters, parameters, "parameter")

        @wraps(function)
        def build(**arguments: object) -> MDP:
            with _wrap_user_errors(source_path):
                mdp = function(**arguments)
            if not isinstance(mdp, MDP):
                raise ModelError(f"The builder must return a model, not {type(mdp).__name__}.")
            return mdp.negate_rewards() if config.minimise and config.model is None else mdp

        self.build = partial(build, **config.parameters)

    def build_model(self, discount: float | None, /, **arguments: object) -> MDP:
        """Build one model. As in a sweep, a builder with a `discount` parameter receives it."""
        if discount is not None and "discount" in inspect.signature(self.build).parameters:
            arguments = {"discount": discount} | self.build.keywords | arguments
        return self.build(**arguments)

    def get_headline_index(self, states: Sequence[Hashable]) -> int:
        """Return the index in `states` of the initial state, or 0 if there is none."""
        is_known = self.initial_state is not None and self.initial_state in states
        return states.index(self.initial_state) if is_known else 0

    def _resolve_function(self) -> tuple[Builder, Path | None]:
        """Return the function that builds the model and, for a user's function, its file."""
        config = self._config
        if config.problem is not None:
            return get_problems(config.problem)[config.problem], None
        if config.builder is not None:
            return _import_builder(config.builder)
        if config.model is not None:
            return self._create_file_builder(config.model), None

        def build_from_environment(**options: Any) -> MDP:
            with closing(gymnasium.make(str(config.gymnasium), **options)) as environment:
                return jb.from_gymnasium(environment)

        return build_from_environment, None

    def _create_file_builder(self, path: Path) -> Builder:
        config = self._config
        # At discount 1 only, the minimum cost to a goal excludes the policies that avoid it.
        minimises_to_goal = config.minimise and config.criterion == "discounted"
        minimises_to_goal &= (
            config.policy is None and "terminal" in config.parameters | config.grids
        )
        is_total = [minimises_to_goal and discount == 1 for discount in self._discounts]
        depends_on_discount = any(is_total) and not all(is_total)

        def read_model(discount: float | None = None, **options: str | None) -> MDP:
            minimise = bool(discount == 1) if depends_on_discount else any(is_total)
            model_file = read_model_file(path, minimise=minimise, **options)
            self._report_states(model_file)
            return (
                model_file.mdp.negate_rewards()
                if config.minimise and not minimise
                else model_file.mdp
            )

        options = inspect.signature(jb.load).parameters.values()
        parameters = [option for option in options if option.name not in ("path", "minimise")]
        if depends_on_discount:
            parameters.insert(0, inspect.signature(read_model).parameters["discount"])
        read_model.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return read_model

    def _report_states(self, model_file: ModelFile) -> None:
        """Record the initial state, and list the inferred terminal states once."""
        states = get_labels(model_file.mdp)[0]
        self.initial_state = next((states[index] for index in model_file.initial_states), None)
        inferred = model_file.inferred_terminal_states
        names = ", ".join(repr(states[index]) for index in inferred[:_MAX_LISTED_STATES])
        if (excess := len(inferred) - _MAX_LISTED_STATES) > 0:
            names += f" and {excess:,} more"
        note = f"Read as terminal, with value 0, because they have no rows: {names}."
        if inferred and note not in self._reported_notes and jax.process_index() == 0:
            self._reported_notes.add(note)
            screen.print_note(note)


def _import_builder(reference: str) -> tuple[Builder, Path]:
    stem, separator, name = reference.rpartition(".py:")
    if not separator:
        raise ModelError(f"Name a builder as file.py:function, not as {Path(reference).name!r}.")
    path = Path(f"{stem}.py")
    loader = SourceFileLoader("jaxbellman_builder", str(path))
    source, module = path.read_bytes(), module_from_spec(ModuleSpec(loader.name, loader))
    # Like a script, the file can import its sibling modules. Its directory comes last in the
    # search path, so that a sibling calendar.py cannot shadow a module that is imported later.
    sys.path.append(str(path.parent))
    module.__file__, sys.modules[module.__name__] = str(path), module
    with _wrap_user_errors(path):
        exec(compile(source, path, "exec"), vars(module))
    functions = {key: member for key, member in vars(module).items() if callable(member)}
    check_names([name], functions, f"function in {path.name},")
    return functions[name], path


@contextmanager
def _wrap_user_errors(source_path: Path | None) -> Iterator[None]:
    """Re-raise any exception as a `ModelError` with the innermost line of `source_path`."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(source_path)]
        if isinstance(error, ModelError) and not lines:
            raise
        location = f"{source_path}, line {lines[-1]}" if lines else "The model could not be built"
        error_type = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
        raise ModelError(f"{location}: {error_type}{error}") from error
