"""A counterexample shows its invariant, its faults and its round, at a prompt and in a report."""

import json
from pathlib import Path

import broken_actors
import pytest
from support import crash, small, study, write

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.actors import Cast
from ddpsa_actors.testing import Invariant, InvariantViolation, assert_invariants, check

HASTY = {"actors.server": f"{broken_actors.__file__}:SumsWhateverItHolds"}


def test_the_command_and_the_report_show_the_offending_message(ddpsa):
    write("hasty.toml", small(HASTY).to_toml())
    shown = ddpsa("check", "hasty.toml").out
    (marked,) = (line.split() for line in shown.splitlines() if "<-- broke it" in line)
    assert ("counted-once, in round" in shown, "crashes after" in shown, marked[3]) == (True, True, "ShareSum")
    assert shown.index("GlobalModel") < shown.index("Holdings of") < shown.index("SumRequest of")
    for again in ([], ["--overwrite"]):
        assert "ddpsa report run" in ddpsa("run", "hasty-failure.toml", "--out=run", *again).err
        page = Path(ddpsa("report", "run").out.strip()).read_text("utf-8")
        assert ("counted-once" in page, "broke it" in Path("run/figures/violation.svg").read_text("utf-8")) == (
            True,
            True,
        )
    (replayed,) = (each for each in json.loads(Path("run/violation.json").read_bytes())["messages"] if "mark" in each)
    assert replayed["sender"] == marked[1]
    ddpsa_actors.run(small(), out="run", overwrite=True)
    assert not Path("run/violation.json").exists()


def test_a_scenarios_own_faults_are_shrunk_too_and_the_report_prints_briefly():
    faults = [crash("client-2", [1]), needed := crash("client-1", [2], 1), crash("server-2", [3])]
    report = check(small(HASTY | {"faults": faults, "network.duplicate": 0.1}), examples=1)
    assert report.summary["violations"][0]["faults"] == {"faults": [needed]}
    assert (len(repr(report).splitlines()), "client-1 crashes after 1 message, in round 2" in repr(report)) == (4, True)
    assert report.plots == ["violation"]


@pytest.mark.parametrize("name", ["HasNoDeadline", "DecaysOnAbort"])
def test_a_violation_that_no_message_causes_marks_none_as_its_cause(name):
    report = check(small(), actors=Cast(parameter_server=getattr(broken_actors, name)))
    assert set(report.to_frame()["mark"].dropna()) == {"the last before it showed"}
    assert report.plot("violation").lines


class NeverShares(Invariant):
    def sent(self, envelope):
        self.require(type(envelope.message).__name__ != "Share", "a share was sent")


def test_a_violation_before_training_can_be_reported(ddpsa):
    write("study.toml", study(keys={"observe.own_invariants": [f"{__file__}:NeverShares"]}).to_toml())
    assert [ddpsa("run", "study.toml", "--out=run").code for _ in range(2)] == [1, 1]
    assert "sum 1 of the statistics" in Path(ddpsa("report", "run").out.strip()).read_text("utf-8")


def test_a_skipped_invariant_does_not_judge_the_search_or_the_replay():
    (violation,) = check(small(HASTY), skip="counted-once").violations
    with pytest.raises(InvariantViolation, match="exact-sum"):
        ddpsa_actors.run(write("failure.toml", violation.to_toml()))
    assert_invariants(violation.scenario, skip=["exact-sum"])
    with pytest.raises(InputError, match="Did you mean 'one-set'"):
        check(small(), skip=["oneset"])
