"""Fake GPUs whose plans are checked in real child processes. FAULT says what goes wrong there, and when."""

import os
import signal
import time

from app.backends import check_process, registry

from ..fakes import FakeGpu, FakeRunner


class Checked(FakeGpu):
    traits = FakeGpu.traits._replace(needs_child_check=True)

    def forms(self, plan):
        return ["quick", "saved"] if plan.half and plan.tuned else ["saved"]

    def open(self, plan):
        fault, _, when = os.environ.get("FAULT", "").partition(" if ")
        runner = FakeRunner(plan, self.device)
        true = {"always", plan.form, plan.rung, plan.half and "half", plan.tuned and "tuned"}
        if fault and true >= set(when.split(" and ")):
            launch = runner.launch
            if fault == "wrong":
                runner.launch = lambda batch: lambda: {name: -rows for name, rows in launch(batch)().items()}
            elif fault == "slow":
                runner.launch = lambda batch: time.sleep(0.01 * len(batch.pictures)) or launch(batch)
            elif fault == "shared buffer":
                waits = []
                runner.launch = lambda batch: waits.append(launch(batch)) or (lambda: waits[-1]())
            elif fault == "hang":
                time.sleep(100)
            elif fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, fault))
            else:
                raise RuntimeError(fault)
        if plan.build_dir and not (plan.build_dir / "model.engine").exists():
            timing = plan.build_dir / "gpu.timing"
            (plan.build_dir / "model.engine").write_text(f"an engine, with timings: {timing.exists()}")
            timing.touch()
        return runner


class Building(Checked):
    traits = Checked.traits._replace(builds_slowly=True)

    def forms(self, plan):
        return ["saved"]


registry.BACKENDS.update(checked=f"{__name__}:Checked", building=f"{__name__}:Building")

if __name__ == "__main__":
    from app.engine import speed

    check_process.answer_parent(speed._time_one_rung if os.environ.get("TIMING") else check_process._check)
