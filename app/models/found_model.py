"""Describes a model as it was found, before the user's settings are laid over it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..config.settings import OutputSettings
from ..core.spec import Activation
from .graph.summary import GraphFacts
from .labels.label_files import Labels
from .recipes import OwnRecipe, RecipeOrigin


@dataclass(frozen=True)
class FoundModel:
    path: Path
    facts: GraphFacts
    recipe: OwnRecipe = lambda: None
    labels: Callable[[], Labels | None] = lambda: None
    """The labels, like the recipe, are read only if the user gives none."""
    activation: Activation | None = None
    """This turns the model's logits into scores, if its config names one."""
    output_name: str | None = None
    outputs: dict[str, OutputSettings] = field(default_factory=dict)
    output_labels: Mapping[str, Callable[[], Labels]] = field(default_factory=dict)
    map_keys: Mapping[str, Callable[[], Labels]] = field(default_factory=dict)
    """An output that is a map of scores has these keys, which name its classes if nothing else does."""
    converted: bool = False
    recipe_origin: RecipeOrigin | None = None
    unclaimed_recipe: Path | None = None
    """This recipe or processor config lies beside the model, but may as well be another model's."""
    headless: bool = False
    """The model's config says that its output is an embedding."""
    tokenizer: Path | None = None
    """This tokenizer belongs to the text tower that lies beside `path`, if there is one."""
    unknown_above: float | None = None
