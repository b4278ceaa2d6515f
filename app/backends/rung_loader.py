"""Choosing the fastest plan that works on one rung, and loading it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..core.failures import describe
from ..errors import ConfigError, ModelError, ProviderError, SetAsideError
from .backend import Backend
from .loaded_rung import LoadedRung
from .plan import AS_SAVED, Plan, Verdict
from .rungs import gpu_backends
from .running_graph import RunningGraph


class RungLoader(NamedTuple):
    graph: RunningGraph
    plain_plan: Callable[[Backend], Plan]
    """This gives a rung's plan before any search, or raises ProviderError if the rung cannot run here."""
    is_brief: bool
    may_build: bool
    varies_recipe: bool
    retries: bool

    def load(self, backend: Backend, lower_rungs: Sequence[str]) -> LoadedRung:
        """Raise ProviderError if no plan works, or if a rung that builds slowly is slower than one below it."""
        plan, verdict = self._choose(backend)
        if verdict and backend.traits.builds_slowly and (slower := self._why_slower(plan, lower_rungs)):
            # A rung that lost because its tuned path failed must not lose in silence.
            raise ProviderError("; ".join([slower, *verdict.warnings])) if verdict.warnings else SetAsideError(slower)
        if verdict and backend.traits.is_reference and plan.form != AS_SAVED:
            if faster := self._load_if_better(backend, plan, verdict):
                return faster
            plan = _as_saved(plan)
        return LoadedRung(backend, plan, verdict, self.graph, is_brief=self.is_brief)

    def needs_search(self, backend: Backend, plan: Plan) -> bool:
        """Tell whether to look for the fastest plan. On the CPU a brief run would end before that had paid."""
        too_brief = self.is_brief and plan.settings.precision != "bf16"
        return not (backend.traits.is_reference and (too_brief or self.varies_recipe)) and backend.needs_search(plan)

    def _choose(self, backend: Backend) -> tuple[Plan, Verdict | None]:
        plan = self.plain_plan(backend)
        if not self.needs_search(backend, plan):
            return plan, None
        from .verification.plan_search import choose_plan

        return choose_plan(backend, plan, may_build=self.may_build, may_tune=not self.varies_recipe, retry=self.retries)

    def _why_slower(self, plan: Plan, lower_rungs: Sequence[str]) -> str | None:
        """Return why this plan is slower than that of the next rung that runs tuned on a GPU, or None."""
        from .verification.speed_contest import why_slower

        for backend in gpu_backends(lower_rungs):
            rival = None
            with suppress(ProviderError):
                rival = self._choose(backend)[0]
            if rival and rival.tuned:
                return why_slower(plan, rival, may_measure=not self.is_brief, again=self.retries)
        return None

    def _load_if_better(self, backend: Backend, plan: Plan, verdict: Verdict) -> LoadedRung | None:
        """Load another form on the reference's rung, or note in `verdict` why not. That rung must never be lost."""
        from .verification.speed_contest import why_slower

        try:
            # At the same precision, either form may be the faster.
            slower = not plan.half and why_slower(plan, _as_saved(plan), may_measure=True, again=self.retries)
            if not slower:
                return LoadedRung(backend, plan, verdict, self.graph, is_brief=self.is_brief)
            verdict.notes.append(f"its {plan.form} form is not used, since {slower}")
        except (ConfigError, ModelError):
            raise
        except Exception as error:
            verdict.lost["fp16"] = f"it failed: {describe(error)}"
            verdict.warnings.append(f"its {plan.form} form is not used, since it failed: {describe(error)}")
        return None


def _as_saved(plan: Plan) -> Plan:
    return plan.but(form=AS_SAVED, half=False)
