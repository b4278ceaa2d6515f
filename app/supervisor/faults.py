"""What follows from an engine's death: the same again, one rung lower, or the end."""

import time
from collections.abc import Sequence

from ..errors import ProviderError
from ..serving.link.messages import Fingerprint

MEMORY_SECONDS = 600
STRIKES_TO_STEP_DOWN = 3
STRIKES_TO_GIVE_UP = 5


class FaultRecord:
    """One engine's recent failures, and the rungs that each model is to leave out because of them."""

    def __init__(self, ladders: Sequence[Sequence[str]]) -> None:
        self.leave_out: list[dict[str, str]] = [{} for _ in ladders]
        self.poisons: dict[Fingerprint, float] = {}
        self._ladders = [list(dict.fromkeys(ladder)) for ladder in ladders]
        self._strikes: list[float] = []
        self._last_was_unexplained = False

    def note(self, cause: str, providers: Sequence[str | None], culprit: Fingerprint | None) -> list[int]:
        """Record a death, and return the models that step down. Raises ProviderError if it is time to give up.

        `providers` were in use, if the engine got that far, and `culprit` was running alone.
        """
        now = time.monotonic()
        rungs = [self._rung(model, providers[model] if providers else None) for model in range(len(self._ladders))]
        can_step = [model for model, rung in enumerate(rungs) if rung != self._ladders[model][-1]]
        if culprit:
            self.poisons[culprit] = now
            # This also explains the death that made the image a suspect.
            if self._last_was_unexplained and self._strikes:
                self._strikes.pop()
        self._last_was_unexplained = culprit is None
        self._strikes = [moment for moment in self._strikes if now - moment < MEMORY_SECONDS]
        # Several different images that kill a rung speak against the rung. But no image may end the server.
        if can_step or not culprit:
            self._strikes.append(now)
        if len(self._strikes) < (STRIKES_TO_STEP_DOWN if can_step else STRIKES_TO_GIVE_UP):
            return []
        reason = f"the engine failed {len(self._strikes)} times in {MEMORY_SECONDS // 60} minutes; at last it {cause}"
        if not can_step:
            raise ProviderError(f"no provider is left: on {', '.join(dict.fromkeys(rungs))}, {reason}")
        for model in can_step:
            self.leave_out[model][rungs[model]] = reason
        self._strikes.clear()
        self.poisons.clear()
        return can_step

    def current_poisons(self) -> list[Fingerprint]:
        """They are forgotten in time, since an image can be blamed for a death that had another cause."""
        now = time.monotonic()
        self.poisons = {poison: moment for poison, moment in self.poisons.items() if now - moment < MEMORY_SECONDS}
        return list(self.poisons)

    def _rung(self, model: int, provider: str | None) -> str:
        return provider or next(rung for rung in self._ladders[model] if rung not in self.leave_out[model])
