"""A model as it was found, before the user's settings are laid over it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..config.settings import OutputSettings
from ..core.spec import Activation
from .facts import GraphFacts
from .labels.files import Labels
from .recipes import OwnRecipe


@dataclass(frozen=True)
class Source:
    path: Path
    facts: GraphFacts
    recipe: OwnRecipe = lambda: None
    labels: Callable[[], Labels | None] = lambda: None
    """Like `recipe`, read only if the user gives none."""
    activation: Activation | None = None
    """What its logits need, if its config says."""
    output_name: str | None = None
    outputs: dict[str, OutputSettings] = field(default_factory=dict)
    converted: bool = False
    recipe_is_publishers: bool = False
    """It comes from a config that was written for the network in its framework, and not for this graph."""
    headless: bool = False
    """Its config says that its output is an embedding."""
    tokenizer: Path | None = None
    """For the text tower that lies beside `path`, if there is one."""
    unknown_above: float | None = None
