"""The graph that really runs: the model's own file, or a cached copy that gives more or runs faster."""

from pathlib import Path

from ..config.settings import ModelSettings
from ..core.cache import file_identity
from ..core.failures import describe
from ..core.spec import ModelSpec
from ..errors import ProviderError
from ..models.derived.outputs import with_optional_outputs
from ..models.derived.store import check_unchanged
from ..models.shaping.shaped import in_one_shape, why_not_shaped


class RunningGraph:
    """An output or a shape that the graph has been given stays, whichever rung runs the model later."""

    def __init__(self, spec: ModelSpec, settings: ModelSettings, cache_dir: Path) -> None:
        self._own, self._settings, self._cache_dir = spec, settings, cache_dir
        self._own_files = self._files = _identify_files(spec)
        # The spec may be minutes old, and new weights must not answer under its labels, recipe and hash.
        check_unchanged(spec, cache_dir)
        self.spec = spec
        self._exposed = self._shaped = self._as_given = False
        self.problem: str | None = None
        """This says why the optional outputs could not be added."""
        self.why_batch_is_fixed: str | None = None

    @property
    def is_a_copy(self) -> bool:
        return self.spec.path != self._own.path

    @property
    def why_no_outputs(self) -> str:
        return f"{self._own.name} cannot give embeddings: {self.problem}"

    @property
    def fails_every_image(self) -> bool:
        """Tell whether the embedding is asked for and missing. A heat map can do without its added output."""
        return bool(self.problem) and "embedding" in self._own.default_heads

    def note_failure(self, running: ModelSpec, error: Exception) -> None:
        """Note that no graph could take the place of `running`, which matters if that lacks the optional outputs."""
        if "embedding" not in running.extra_outputs:
            self.problem = describe(error)

    def prepare(self, *, expose: bool, shape: bool) -> ModelSpec:
        """Return the graph, with the optional outputs if `expose`, and in one shape if `shape`."""
        expose, shape = ((wish and not self._as_given) for wish in (expose or self._exposed, shape or self._shaped))
        if (expose, shape) == (self._exposed, self._shaped) and self.is_unchanged():
            return self.spec
        _require(self._own, self._own_files)
        spec = self._own
        if expose:
            try:
                spec, self.problem = with_optional_outputs(spec, self._cache_dir), None
            except Exception as error:
                self.problem = describe(error)
        if shape:
            unshaped, spec = spec, in_one_shape(spec, self._settings, self._cache_dir)
            self.why_batch_is_fixed = why_not_shaped(unshaped, self._cache_dir) if spec.fixed_batch_size else None
        _require(self._own, self._own_files)
        self.spec, self._files, self._exposed, self._shaped = spec, _identify_files(spec), expose, shape
        return spec

    def use_own(self, problem: str) -> None:
        """Run the model's own file from now on, and no copy of it."""
        self.spec, self._files, self.problem, self._as_given = self._own, self._own_files, problem, True
        self._exposed = self._shaped = False

    def is_unchanged(self) -> bool:
        return _identify_files(self.spec) == self._files

    def require_unchanged(self) -> None:
        _require(self.spec, self._files)


def _require(spec: ModelSpec, files: list[object]) -> None:
    if _identify_files(spec) != files:
        raise ProviderError(f"{spec.path} has changed since it was loaded; start again to use it")


def _identify_files(spec: ModelSpec) -> list[object]:
    return [file_identity(spec.path.parent / name) for name in (spec.path.name, *spec.external_files)]
