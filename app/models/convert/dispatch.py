"""Picks the way from a checkpoint to ONNX."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from ...config_loader import Table
from ..publisher import Publisher
from . import export, resnet, vit
from .builder import Unsupported, Weights, open_weights

_Build = Callable[[Table, Weights, Path, tuple[int, int] | None], None]

logger = logging.getLogger(__name__)


def convert(publisher: Publisher, get_weights: Callable[[], Sequence[Path]], path: Path) -> None:
    """Write `path`. `get_weights` may download, so it waits until some way is known to be open."""
    try:
        build = _converter(publisher)
        with open_weights(get_weights()) as weights:
            logger.info("converting %s to ONNX; this happens once", publisher.model)
            build(publisher.config, weights, path, publisher.input_size())
        return
    except Unsupported as difference:
        reason = str(difference)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        reason = f"its config.json has an unexpected value: {error}"
    export.check_installed(publisher.model, reason)
    with open_weights(files := get_weights()):
        logger.info("exporting %s with PyTorch, since %s; this happens once", publisher.model, reason)
    export.export(publisher, files, path)


def _converter(publisher: Publisher) -> _Build:
    config = publisher.config
    if "quantization_config" in config:
        raise Unsupported("its weights are quantised")
    if publisher.is_timm:
        resnet.check_timm(config)
        return resnet.build_timm
    if config.get("model_type") == "resnet":
        resnet.check_transformers(config)
        return resnet.build_transformers
    if config.get("model_type") == "vit":
        vit.check(config)
        return vit.build
    raise Unsupported(f"it is a {config.get('model_type')}")
