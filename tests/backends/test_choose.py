"""The search for a plan that works. Its checks run in real child processes, on a fake GPU."""

import os
import signal
import time

import pytest

from app.backends import check_process, choose, registry
from app.backends.ort.cuda import Cuda
from app.errors import NotBuiltError, ProviderError
from app.gpu.driver import Driver, Gpu

from ..fakes import OUT_OF_MEMORY, FakeGpu, FakeRunner
from ..support import write_colour_model
from .plans import make_plan


class Checked(FakeGpu):
    """FAULT says what goes wrong in the child, and when."""

    traits = FakeGpu.traits._replace(needs_child_check=True)

    def forms(self, plan):
        return ["quick", "saved"] if plan.half and plan.tuned else ["saved"]

    def open(self, plan):
        fault, _, when = os.environ.get("FAULT", "").partition(" if ")
        runner = FakeRunner(plan, self.device)
        if fault and {"always": True, "quick": plan.form == "quick", "half": plan.half, "tuned": plan.tuned}[when]:
            if fault == "wrong":
                right = runner.launch
                runner.launch = lambda batch: lambda: {name: -rows for name, rows in right(batch)().items()}
            elif fault == "hang":
                time.sleep(100)
            elif fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, fault))
            else:
                raise RuntimeError(fault)
        if plan.build_dir and not (plan.build_dir / "model.engine").exists():
            (plan.build_dir / "model.engine").write_text("an engine")
        return runner


class Building(Checked):
    traits = Checked.traits._replace(builds_slowly=True)

    def forms(self, plan):
        return ["saved"]


BACKENDS = {"checked": f"{__name__}:Checked", "building": f"{__name__}:Building"}
registry.BACKENDS.update(BACKENDS)


@pytest.fixture
def checks(monkeypatch):
    """The plans that were checked. The child runs this module, and so knows its back ends."""
    checks = []

    def check(plan):
        checks.append(plan)
        return check_process.check_in_child(plan, __name__)

    monkeypatch.setattr(choose, "check_in_child", check)
    monkeypatch.setattr(choose.builds, "check_in_child", check)
    return checks


@pytest.fixture
def plan_for(tmp_path):
    def plan_for(rung="checked", gain=10.0, may_build=True, **options):
        plan = make_plan(tmp_path, rung, model=write_colour_model(tmp_path / "m.onnx", gain=gain), **options)
        return choose.choose_plan(registry.backend_for(rung), plan, may_build=may_build)

    return plan_for


@pytest.mark.parametrize(
    ("fault", "outcome", "note"),
    [
        ("it broke if quick", (True, True, "saved"), "(quick) is not used, since it failed: it broke"),
        ("wrong if half", (False, True, "saved"), "it stays in fp32"),
        ("SIGABRT if tuned", (True, False, "saved"), "without the tuned path, which failed: it crashed the process"),
    ],
)
def test_only_what_fails_is_given_up_and_that_is_remembered(plan_for, checks, monkeypatch, fault, outcome, note):
    monkeypatch.setenv("FAULT", fault)
    plan, verdict = plan_for(precision="fp16")
    assert (plan.half, plan.tuned, plan.form) == outcome
    assert [note in each for each in verdict.notes] == [True]
    checks.clear()
    assert (plan_for(precision="fp16"), checks) == ((plan, verdict), [])


@pytest.mark.parametrize("fault", ["SIGKILL", "hang", OUT_OF_MEMORY])
def test_a_check_that_was_cut_short_is_not_held_against_the_plan(plan_for, checks, monkeypatch, fault):
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", f"{fault} if tuned")
        # The limit is short only for the check that hangs.
        check = choose.check_in_child
        patch.setattr(
            choose,
            "check_in_child",
            lambda plan: (
                patch.setattr(check_process, "_TIMEOUT_SECONDS", 1 if plan.tuned and fault == "hang" else 300)
                or check(plan)
            ),
        )
        assert not plan_for()[0].tuned
    assert plan_for()[0].tuned


def test_a_rung_on_which_nothing_passes_gives_the_reason(plan_for, checks, monkeypatch):
    monkeypatch.setenv("FAULT", "no cuDNN if always")
    with pytest.raises(ProviderError, match="no cuDNN"):
        plan_for()


def test_installing_cupy_or_another_library_changes_the_fingerprint(tmp_path, monkeypatch, colour_model):
    monkeypatch.setattr("app.backends.ort.nvidia.driver", lambda: Driver((Gpu("A", "9.0", 1),), (13, 0), "580"))
    monkeypatch.syspath_prepend(tmp_path)
    plan = make_plan(tmp_path, "cuda", **colour_model)
    seen = [Cuda("cuda").fingerprint(plan)]
    for wheel in ("cupy_cuda13x-14.0.0", "nvidia_cudnn_cu13-9.1.0"):
        (tmp_path / f"{wheel}.dist-info").mkdir()
        assert Cuda("cuda").fingerprint(plan) not in seen
        seen.append(Cuda("cuda").fingerprint(plan))


def test_an_engine_is_built_once_and_again_whenever_it_could_be_stale(plan_for, checks, monkeypatch):
    def build_dir(**changes):
        return plan_for("building", **changes)[0].build_dir

    with pytest.raises(NotBuiltError):
        build_dir(may_build=False)
    first = build_dir()
    assert (build_dir(may_build=False), len(checks)) == (first, 1)
    others = [build_dir(gain=11.0), build_dir(max_batch_size=4), build_dir(precision="fp16")]
    monkeypatch.setattr(Building, "fingerprint", lambda self, plan: "another GPU")
    assert len({first, *others, build_dir()}) == len(checks) == 5


def test_a_damaged_engine_is_built_again(plan_for, checks):
    engine = plan_for("building")[0].build_dir / "model.engine"
    engine.write_text("an eng")
    plan_for("building")
    assert (len(checks), engine.read_text()) == (2, "an engine")


if __name__ == "__main__":
    check_process.answer_parent(check_process._check)
