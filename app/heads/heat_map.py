"""A heat map is a coarse grid over the picture that the model saw, highest where its top label came from."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..core.failures import describe
from ..core.recipe import Recipe, plan_geometry, seen_fractions
from ..core.spec import ModelSpec
from ..errors import ImageError
from ..preprocess import Pixels
from .head import NOT_FINITE, Head, Outputs, Photo
from .registry import HeatMapOption
from .top_k import real_values

Grid = NDArray[np.floating[Any]]

# Occlusion hides each square of _WINDOW x _WINDOW cells in turn. One cell is too little for a model to miss.
_CELLS = 7
_WINDOW = 2
_CORNERS = [(row, column) for row in range(_CELLS - _WINDOW + 1) for column in range(_CELLS - _WINDOW + 1)]
_LEAST_CHANCE = 1e-12
_STRONGEST_TINT = 0.65
_LONGEST_DRAWN_SIDE = 4096


class HeatMap(Head[HeatMapOption]):
    """`read` takes a grid from the outputs if they allow it, and `finish` finds one by occlusion if they do not."""

    added_output = "feature_map"
    needs_picture = is_slow = True
    _weights: NDArray[np.float32] | None = None

    def read(self, outputs: Outputs, options: Sequence[HeatMapOption]) -> Sequence[Grid | ImageError | None]:
        spec = self.spec
        if spec.anomaly_grid:
            grids = outputs[spec.extra_outputs["anomaly"]].reshape(-1, *spec.anomaly_grid).astype(np.float32)
            return [grid if np.isfinite(grid).all() else NOT_FINITE for grid in grids]
        if not spec.feature_map:
            return [None] * len(options)
        maps, scores = outputs[spec.extra_outputs[self.added_output]], real_values(spec, outputs[spec.output.name])
        return [self._weigh(*row) if asked else None for *row, asked in zip(maps, scores, options, strict=True)]

    def finish(self, value: Grid | None, option: HeatMapOption, photo: Photo) -> dict[str, Any]:
        grid = occlusion_grid(photo.infer(occluded(photo.picture)), self.spec) if value is None else value
        heat_map = placed(grid, self.spec.recipe, *photo.upright_size())
        if option == "drawn":
            heat_map["jpeg"] = draw(photo.upright_pixels(_LONGEST_DRAWN_SIDE), heat_map)
        return heat_map

    def _weigh(self, features: NDArray[Any], scores: NDArray[Any]) -> Grid | ImageError:
        """Weigh the graph's last feature map by the best class, which gives a class activation map."""
        layout = self.spec.feature_map
        assert layout
        if not np.isfinite(features).all():
            return NOT_FINITE
        cells = layout.rows * layout.columns
        by_cell = features.reshape(-1, cells).T if layout.channels_first else features.reshape(cells, -1)
        if self._weights is None:
            from ..models.derived.class_activation import class_weights

            try:
                self._weights = class_weights(layout, by_cell.shape[1])
            except Exception as error:
                return ImageError("inference_failed", f"a heat map's weights cannot be read: {describe(error)}")
        # Unlike a matrix product, this starts no threads, which would compete with the decoders.
        heat = np.einsum("ij,j->i", by_cell, self._weights[scores.argmax()])
        grid: Grid = heat.reshape(layout.rows, layout.columns) * _direction(scores, self.spec)
        return grid


def occluded(picture: Pixels) -> list[Pixels]:
    """Return the picture, and then a copy for each window, painted over in the picture's median colour."""
    rows, columns = (np.linspace(0, side, _CELLS + 1).round().astype(int) for side in picture.shape[:2])
    colour = np.median(picture[::4, ::4], axis=(0, 1))
    pictures = [picture]
    for row, column in _CORNERS:
        pictures.append(hidden := picture.copy())
        hidden[rows[row] : rows[row + _WINDOW], columns[column] : columns[column + _WINDOW]] = colour
    return pictures


def occlusion_grid(outputs: NDArray[np.float64], spec: ModelSpec) -> Grid:
    """Return how far the top label falls, on average, while a cell is hidden. `outputs` are those for `occluded`."""
    outputs, best = real_values(spec, outputs), int(outputs[0].argmax())
    # The evidence is in log odds, which still move when a score is all but 1.
    if spec.gives_probabilities:
        chances, least = outputs[:, best], spec.quantisation[0] / 2 if spec.quantisation else _LEAST_CHANCE
        # fp16 rounds a chance above 0.9998 to 1, but keeps the small ones of its rivals.
        against = 1 - chances if spec.is_tagger or outputs.shape[1] == 1 else np.delete(outputs, best, 1).sum(axis=1)
        evidence = np.log(chances.clip(least) / against.clip(least))
    elif spec.activation == "softmax":
        evidence = outputs[:, best] - np.logaddexp.reduce(np.delete(outputs, best, axis=1), axis=1)
    else:
        evidence = outputs[:, best]
    falls, counts = np.zeros((2, _CELLS, _CELLS))
    for (row, column), left in zip(_CORNERS, evidence[1:], strict=True):
        falls[row : row + _WINDOW, column : column + _WINDOW] += evidence[0] - left
        counts[row : row + _WINDOW, column : column + _WINDOW] += 1
    grid: Grid = falls / counts * _direction(outputs[0], spec)
    return grid


def _direction(outputs: NDArray[Any], spec: ModelSpec) -> int:
    """Return -1 where one output stands for two names and the first wins, since what lowers it is the evidence."""
    says_no = len(outputs) == 1 and len(spec.labels or ()) == 2 and outputs[0] < 0.5 * spec.gives_probabilities
    return -1 if says_no else 1


def placed(grid: Grid, recipe: Recipe, width: int, height: int) -> dict[str, Any]:
    """Return the `heat_map` field for an upright photo of this size."""
    geometry = plan_geometry(recipe, width, height)
    seen = np.array(recipe.size[::-1])
    start, whole = np.array([geometry.left, geometry.top]), np.array([geometry.width, geometry.height])
    first, last = np.maximum(start, 0), np.minimum(start + seen, whole)
    if (last - first < seen).any():  # The rest was padding, so the cells are spread over the photo alone.
        steps, cells = (last - first) / seen, np.array(grid.shape[::-1])
        shifts = (first - start) / seen * cells + steps / 2 - 0.5
        source = np.array([[steps[0], 0, shifts[0]], [0, steps[1], shifts[1]]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        grid = np.asarray(cv2.warpAffine(grid, source, cells.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE))
    # What speaks against the label gets no heat, unless nothing speaks for it.
    heat = np.maximum(grid, 0, dtype=np.float64) if grid.max() > 0 else grid.astype(np.float64)
    heat = (heat - heat.min()) / (np.ptp(heat) or 1)
    return {"grid": heat.round(3).tolist(), "box": np.round(seen_fractions(recipe, width, height), 5).tolist()}


def draw(photo: Pixels, heat_map: dict[str, Any]) -> bytes:
    """Return a JPEG of the upright photo, tinted by its heat map. What the model did not see is darkened."""
    height, width = photo.shape[:2]
    left, top, right, bottom = np.multiply(heat_map["box"], [width, height] * 2)
    inside = np.s_[int(top) : max(int(top) + 1, round(bottom)), int(left) : max(int(left) + 1, round(right))]
    photo = np.asarray(cv2.cvtColor(photo, cv2.COLOR_RGB2BGR), np.uint8)
    size = photo[inside].shape[1::-1]
    heat = cv2.resize(np.array(heat_map["grid"], np.float32), size, interpolation=cv2.INTER_CUBIC).clip(0, 1)
    colours = cv2.applyColorMap((heat * 255).astype(np.uint8), cv2.COLORMAP_TURBO)
    drawn = photo // 2
    drawn[inside] = cv2.blendLinear(photo[inside], colours, 1 - _STRONGEST_TINT * heat, _STRONGEST_TINT * heat)
    return cv2.imencode(".jpg", drawn, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
