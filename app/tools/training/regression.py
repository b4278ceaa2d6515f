"""Fits logistic regression on embeddings, and chooses its regularisation and confidence on held-out photos."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]

FOLDS = 5
NEVER_HELD_OUT = -1
# A strength is the weight of each photo against the penalty, so the first one regularises most.
_STRENGTHS = (0.001, 0.01, 0.1, 1.0, 10.0)
_UNTESTED_STRENGTH = 1.0
_SHRINKAGE = 0.5
_MOST_ITERATIONS = 200


class Regression(NamedTuple):
    """Logits are `embedding @ matrix.T + bias`."""

    matrix: Floats
    bias: Floats
    strength: float
    held_out: Floats
    """Each photo that has a fold has a row of chances here, given by a head that has not seen it."""


def assign_folds(truths: Indices, groups: Indices) -> Indices:
    """Return each photo's fold. A group stays together, and no class is ever held out whole.

    A class is cut into runs, since photos that follow each other are often of one scene.
    """
    folds = np.full(groups.max() + 1, NEVER_HELD_OUT)
    members = [list(dict.fromkeys(groups[truths == truth].tolist())) for truth in range(truths.max() + 1)]
    for truth, own in enumerate(members):
        parts = min(FOLDS, len(own))
        folds[own] = (np.arange(len(own)) * parts // len(own) + truth) % FOLDS
    for own in members:  # This comes last, since a group under two classes got the later one's fold.
        if len(set(folds[own].tolist())) == 1:
            folds[own[0]] = NEVER_HELD_OUT
    return folds[groups]


def fit_head(vectors: Floats, truths: Indices, folds: Indices, layers: int = 1) -> Regression:
    """Each vector holds the features of `layers` layers, one after the other."""
    # Layers count alike. A layer's features share one scale, or one that hardly moved in training would be magnified.
    spreads = np.sqrt(vectors.var(axis=0).reshape(layers, -1).mean(axis=1))
    centre, scale = vectors.mean(axis=0), np.where(spreads, spreads, 1).repeat(vectors.shape[1] // layers)
    features, axes = (vectors - centre) / scale, None
    if len(features) < features.shape[1]:  # Few photos span few directions, and the others play no part.
        axes = np.linalg.qr(features.T)[0]
        features = features @ axes
    width = vectors.shape[1]
    strength, sharpness, held_out = _cross_validate(features, truths, folds, width)
    matrix, bias = _Fit(features, truths, slice(None), width).at(strength)
    matrix = (matrix if axes is None else matrix @ axes.T) / scale
    return Regression(sharpness * matrix, sharpness * (bias - matrix @ centre), strength, held_out)


class _Fit:
    """Fits one set of photos at several strengths, each time starting from the last result."""

    def __init__(self, features: Floats, truths: Indices, rows: NDArray[np.bool] | slice, width: int) -> None:
        self._features, self._rows, self._truths = features, rows, truths[rows]
        means = class_sums(features[rows], self._truths) / np.bincount(self._truths)[:, None].astype(features.dtype)
        self._whitening = playing_down(features[rows] - means[self._truths], width)
        # How many photos a class was given says little about how often it will come.
        self._model = LogisticRegression(class_weight="balanced", max_iter=_MOST_ITERATIONS, warm_start=True)

    def at(self, strength: float) -> tuple[Floats, Floats]:
        # Weights do the work of scikit-learn's `C`, which has another name from version 1.10 on.
        weights = np.full(len(self._truths), strength)
        with warnings.catch_warnings():
            # Stopping early only regularises. The second warning comes when classes have one or two photos.
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = self._model.fit(self._features[self._rows] @ self._whitening, self._truths, weights)
        matrix, bias = model.coef_ @ self._whitening.T, model.intercept_
        if len(matrix) == 1:  # Two classes share one row.
            return np.concatenate([-matrix, matrix]) / 2, np.concatenate([-bias, bias]) / 2
        return matrix, bias


def class_sums(rows: Floats, truths: Indices) -> Floats:
    sums = np.zeros((truths.max() + 1, rows.shape[1]), rows.dtype)
    np.add.at(sums, truths, rows)
    return sums


def playing_down(residuals: Floats, width: int) -> Floats:
    """Return a matrix that plays down the directions of these harmless differences, such as those of pose."""
    variances, axes = np.linalg.eigh((residuals.T @ residuals).astype(np.float64))
    relative = variances.clip(0) / (variances.sum() / width or 1)
    whitening: Floats = (axes / np.sqrt((1 - _SHRINKAGE) * relative + _SHRINKAGE)).astype(residuals.dtype)
    return whitening


def _cross_validate(features: Floats, truths: Indices, folds: Indices, width: int) -> tuple[float, float, Floats]:
    """Return the strength with the lowest log loss, the factor that calibrates it, and the held-out chances."""
    tested = folds != NEVER_HELD_OUT
    logits = np.zeros((len(truths), truths.max() + 1))
    best, lowest = (_UNTESTED_STRENGTH, 1.0, logits[:0]), np.inf
    fits = {fold: _Fit(features, truths, folds != fold, width) for fold in np.unique(folds[tested])}
    for strength in _STRENGTHS if fits else ():
        for fold, fit in fits.items():
            matrix, bias = fit.at(strength)
            logits[folds == fold] = features[folds == fold] @ matrix.T + bias
        sharpness, loss = _calibrate(logits[tested], truths[tested])
        if loss >= lowest:
            break  # Weaker ones are slower to fit, and only get worse.
        best, lowest = (strength, sharpness, softmax(sharpness * logits[tested], axis=1)), loss
    return best


def _calibrate(logits: Floats, truths: Indices) -> tuple[float, float]:
    """Return the best factor for the logits, and the log loss that it gives, with every class counting the same."""
    weights = 1 / np.bincount(truths)[truths]
    # This is Laplace's rule: n right answers in a row do not make the next one certain.
    doubt = 1 / (len(truths) + 2)

    def loss(log_factor: float) -> float:
        chances = log_softmax(np.exp(log_factor) * logits, axis=1)
        each = (1 - doubt) * chances[np.arange(len(truths)), truths] + doubt * chances.mean(axis=1)
        return -float(np.average(each, weights=weights))

    found = minimize_scalar(loss, bounds=(-4, 7), method="bounded", options={"xatol": 0.01})
    return float(np.exp(found.x)), float(found.fun)
