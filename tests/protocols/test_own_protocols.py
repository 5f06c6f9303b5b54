"""Users' protocols run, and the probe, the audit and `check` judge them without a reader."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support import GAUSSIAN, NO_NOISE, crash, delay, interrupt, recorded, small, study, write

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server
from ddpsa_actors.actors.messages import Message
from ddpsa_actors.protocols import (
    CheckedMessage,
    ClientPart,
    Deadline,
    GlobalModel,
    Party,
    Protocol,
    Route,
    Trust,
    Vector,
    Wait,
)
from ddpsa_actors.studies import sweep
from ddpsa_actors.testing import Invariant, check
from ddpsa_actors.threats import audit, probe

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")
EXAMPLE = re.search(r"```python file\n(.*?)```", PAGE, re.DOTALL)[1]
TWELVE = GAUSSIAN | {"federation.clients": 12, "federation.min_clients": 4}


def regions(keys=None, old="", new=""):
    assert old in EXAMPLE
    name = write(f"two_levels_{len(old)}.py", EXAMPLE.replace(old, new) if old else EXAMPLE)
    return TWELVE | {"sharing.scheme": f"{name}:TwoLevels", "sharing.options": {"regions": 3}} | (keys or {})


def verdicts(keys, *coalitions, **own):
    return probe(small(keys), coalitions, **own).coalitions


def test_the_example_is_short_and_gives_the_built_in_protocols_weights():
    assert len(EXAMPLE.splitlines()) < 100
    own, built_in = recorded(regions()), recorded(TWELVE)
    assert own.result.rounds.completed == 3
    assert own.outcomes[-1].weights.tobytes() == built_in.outcomes[-1].weights.tobytes()
    assert own.result.privacy.unverified == ["TwoLevels"]


def test_a_lost_client_costs_its_region_and_a_resumed_run_is_the_unbroken_one():
    faults = [crash("client-4", [2], after_messages=2), delay("region-0", [3], 5000)]
    scenario = small(regions({"faults": faults, "training.rounds": 5}))
    whole = ddpsa_actors.run(scenario)
    assert [len(each["included"]) for each in whole.history] == [12, 8, 8, 12, 12]
    assert not {"client-1", "client-4"} & set(whole.history[1]["included"])
    interrupt(scenario, 3)
    assert ddpsa_actors.resume("run").digest == whole.digest


def test_a_region_learns_its_sum_at_the_epsilon_of_that_sums_noise():
    keys = regions()
    alone, helped, everyone = verdicts(
        keys, ["region-1"], ["region-1", "client-1"], ["parameter-server", "region-0", "region-1", "region-2"]
    )
    assert (alone.learns, alone.sums) == ("aggregate", [["client-1", "client-4", "client-7", "client-10"]])
    assert (helped.learns, helped.sums[0]) == ("aggregate", ["client-4", "client-7", "client-10"])
    assert (everyone.learns, len(everyone.sums), everyone.exposed_clients) == ("aggregate", 3, [])
    for verdict, clients in ((alone, 4), (helped, 3), (everyone, 4)):
        louder = small(TWELVE | {"privacy.noise_multiplier": 2.0 * clients**0.5})
        assert verdict.epsilon == pytest.approx(ddpsa_actors.budget(louder).epsilon, rel=1e-3)


def test_all_but_one_client_of_a_region_expose_the_last():
    (found,) = verdicts(regions(), ["region-0", "client-0", "client-3", "client-6"])
    assert (found.learns, found.exposed_clients) == ("updates", ["client-9"])
    assert found.epsilon == pytest.approx(ddpsa_actors.budget(small(TWELVE)).epsilon)


def test_the_example_passes_under_faults():
    assert check(small(regions()), examples=25).violations == []


REUSES = "protocol.split(client, update.round,", "protocol.split(client, 1,"
COUNTS_TWICE = "for each in sums.values())", "for each in [*sums.values(), *list(sums.values())[:1]])"
OVERCLAIMS = "smallest_sum=self.clients // len(self.servers))", "smallest_sum=self.clients)"


@pytest.mark.parametrize(
    ("flaw", "invariant"), [(REUSES, "keeps-trust"), (COUNTS_TWICE, "exact-sum"), (OVERCLAIMS, "keeps-trust")]
)
def test_a_flawed_twin_is_caught(flaw, invariant):
    (violation,) = check(small(regions(None, *flaw)), examples=10).violations
    assert violation.invariant == invariant


def test_the_probe_sees_a_reused_mask():
    found = verdicts(regions(None, *REUSES), *[[f"client-{each}"] for each in (0, 3, 6, 9)])
    assert any(each.learns == "updates" and each.how == ["differences"] for each in found)
    assert {each.learns for each in verdicts(regions(), ["client-0"], ["client-9"])} == {"aggregate"}


def test_the_audit_holds_the_example_to_its_claim_and_refutes_a_larger_one():
    keys = {"privacy.noise": "distributed", "privacy.noise_multiplier": 1.0, "federation.clients": 24}
    keys |= {"sharing.options": {"regions": 8}, "federation.min_clients": 3}
    assert audit(small(regions(keys)), 600).worst_case.verdict == "consistent"
    assert audit(small(regions(keys | {"federation.min_clients": 24}, *OVERCLAIMS)), 600).violated


def test_the_example_sums_a_tables_statistics_too():
    keys = {key: each for key, each in regions().items() if key.startswith("sharing")}
    result = ddpsa_actors.run(study(keys=keys | {"seed": 0, "privacy.noise": "local"}, sites=6))
    assert result.rounds.completed == 10
    assert not result.privacy.publishable


class Upload(Vector):
    ROUTE = Route("client", "shuffler", deadlines=1)


@dataclass(frozen=True, eq=False)
class Shuffled(CheckedMessage):
    ROUTE = Route("shuffler", "parameter-server")
    clients: tuple
    rows: np.ndarray


class Shuffler(Party):
    def begin(self, round):
        self.set_alarm(self.now + self.setup.deadline, Deadline(round))

    def on_message(self, sender, message):
        if isinstance(message, Deadline) and (uploads := self.got(Upload)):
            rows = np.array([each.payload for each in uploads.values()])
            order = self.setup.streams.generator("order", self.index, message.round).permutation(len(rows))
            self.send("parameter-server", Shuffled(message.round, tuple(sorted(uploads)), self.bent(rows[order])))

    def bent(self, rows):
        return rows


class Uploads(ClientPart):
    def uploads(self, client, update):
        return [("shuffler-0", Upload(update.round, update.vector))]


class Shuffling(Protocol):
    messages, computes_in, shuffler = (GlobalModel, Upload, Shuffled), "floats", Shuffler

    def parties(self):
        return {"shuffler": (self.shuffler, 1)}

    def trust(self):
        return Trust()

    def client_part(self):
        return Uploads()

    def aggregate(self, parameter_server, request):
        parameter_server.broadcast(parameter_server.cohort, request)
        replies = yield Wait(Shuffled, self.servers, 1)
        parameter_server.include(client for each in replies.values() for client in each.clients)
        return self.add(row for each in replies.values() for row in each.rows)


def test_a_shuffler_is_judged_only_by_what_applies_to_it():
    class NeverAll(Invariant):
        def on_outcome(self, outcome):
            self.require(len(outcome.included) < 3, "all are in")

    assert check(small(), protocol=Shuffling, examples=25).violations == []
    declaring = type("Declaring", (Shuffling,), {"invariants": (NeverAll,)})
    assert [each.invariant for each in check(small(), protocol=declaring, examples=2).violations] == ["NeverAll"]
    found = verdicts({}, ["shuffler-0"], ["parameter-server"], ["client-0"], protocol=Shuffling)
    assert [each.learns for each in found] == ["updates", "updates", "aggregate"]
    assert audit(small(), 300, protocol=Shuffling).worst_case.verdict == "consistent"


@pytest.mark.parametrize("bend", [np.sign, np.tanh, lambda rows: np.sort(rows, axis=0), lambda rows: rows.round(1)])
def test_what_is_not_linear_is_unknown(bend):
    bending = type("Bending", (Shuffler,), {"bent": staticmethod(bend)})
    (found,) = verdicts({}, ["parameter-server"], protocol=type("Bent", (Shuffling,), {"shuffler": bending}))
    assert (found.learns, found.epsilon, "Shuffled" in found.unread) == ("unknown", None, True)


class Part(Vector):
    ROUTE = Route("client", "holder", deadlines=1)


class PartSum(Vector):
    ROUTE = Route("holder", "parameter-server", deadlines=2)


class Holder(Party):
    def on_message(self, sender, message):
        if len(parts := self.got(Part)) == self.protocol.clients:
            self.send("parameter-server", PartSum(message.round, self.protocol.add(e.payload for e in parts.values())))


class Splits(ClientPart):
    def uploads(self, client, update):
        protocol = client.setup.protocol
        shares = protocol.split(client, update.round, update.vector, 4, threshold=3)
        return [(name, Part(update.round, each)) for name, each in zip(protocol.servers, shares, strict=True)]


class ThreeOfFour(Protocol):
    messages, computes_in = (GlobalModel, Part, PartSum), "field"

    def parties(self):
        return {"holder": (Holder, 4)}

    def trust(self):
        return Trust(threshold=3, smallest_sum=self.clients)

    def client_part(self):
        return Splits()

    def aggregate(self, parameter_server, request):
        parameter_server.broadcast(parameter_server.cohort, request)
        sums = yield Wait(PartSum, self.servers, 3)
        parameter_server.include(parameter_server.cohort if len(sums) == 3 else ())
        return self.interpolate({self.servers.index(name): each.payload for name, each in sums.items()}, 3)


def test_a_threshold_of_ones_own_gets_the_verdicts_of_the_built_in_one():
    own = probe(small(GAUSSIAN), protocol=ThreeOfFour).by_size
    shamir = {"sharing.scheme": "shamir", "sharing.threshold": 3, "federation.servers": 4, "federation.min_clients": 3}
    built_in = probe(small(GAUSSIAN | shamir)).by_size
    assert [(each.learns, each.epsilon) for each in own] == [(each.learns, each.epsilon) for each in built_in]
    assert check(small(), protocol=ThreeOfFour, examples=15).violations == []


class Masked(Vector):
    ROUTE = Route("client", "parameter-server", deadlines=1)


@dataclass(frozen=True, eq=False)
class Seed(CheckedMessage):
    ROUTE = Route("client", "helper", deadlines=1)
    seed: bytes


class MaskSum(Vector):
    ROUTE = Route("helper", "parameter-server", deadlines=2)


class Helper(Party):
    def on_message(self, sender, message):
        if len(seeds := self.got(Seed)) == self.protocol.clients:
            total = self.protocol.add(self.protocol.expand(each.seed) for each in seeds.values())
            self.send("parameter-server", MaskSum(message.round, total))


class Masks(ClientPart):
    def uploads(self, client, update):
        protocol = client.setup.protocol
        seed = protocol.seed_of(client, update.round)
        masked = protocol.add([update.vector, protocol.expand(seed)])
        return [("parameter-server", Masked(update.round, masked)), ("helper-0", Seed(update.round, seed))]


class Helped(Protocol):
    messages = GlobalModel, Masked, Seed, MaskSum

    def seed_of(self, client, round):
        return self.seed(client, round)

    def parties(self):
        return {"helper": (Helper, 1)}

    def trust(self):
        return Trust(threshold=1, smallest_sum=self.clients)

    def client_part(self):
        return Masks()

    def aggregate(self, parameter_server, request):
        parameter_server.broadcast(parameter_server.cohort, request)
        masked = yield Wait(Masked, parameter_server.cohort, self.clients)
        masks = yield Wait(MaskSum, self.servers, 1)
        parameter_server.include(masked if masks and len(masked) == self.clients else ())
        return self.subtract(self.add(each.payload for each in masked.values()), masks["helper-0"].payload)


def test_seeds_are_masks_unless_anyone_could_work_them_out():
    found = verdicts({}, ["helper-0"], ["parameter-server"], ["helper-0", "parameter-server"], protocol=Helped)
    assert [each.learns for each in found] == ["nothing", "aggregate", "updates"]
    public = type("Public", (Helped,), {"seed_of": lambda self, client, round: bytes([round, client.index] * 16)})
    assert verdicts({}, ["parameter-server"], protocol=public)[0].learns == "unknown"


def test_a_reply_that_comes_before_its_wait_is_kept():
    """Under jitter the helper can answer before the last masked update is in."""
    assert check(small(), protocol=Helped, examples=40).violations == []


def test_a_sweep_compares_a_protocol_with_a_built_in_one():
    scenario = small(NO_NOISE | {"sweep": {"sharing.scheme": ["additive", "custom"]}})
    one, other = sweep(scenario, protocol=ThreeOfFour)["runs"]
    assert one["metrics"]["test_loss"] == pytest.approx(other["metrics"]["test_loss"])


@pytest.mark.parametrize(
    ("flaw", "error", "words"),
    [
        (
            ('Route("client", "region"', 'Route("client", "regoin"'),
            InputError,
            "the roles are client, parameter-server",
        ),
        (('self.options["regions"])}', 'self.options["region"])}'), InputError, r"KeyError.*two_levels.*line \d+"),
        (("parameter_server.include(", "list("), RunError, "must name the clients in its sum"),
        (("return self.add(", "return list("), RunError, "must return the sum as one vector"),
        (("protocol.members(region)):", "protocol.members(regoin)):"), RunError, r"NameError.*line 28"),
    ],
)
def test_a_mistake_is_named(flaw, error, words):
    with pytest.raises(error, match=words):
        recorded(regions(None, *flaw))


def test_a_message_off_its_route_is_named_in_the_failure():
    result = recorded(regions(None, 'Route("client", "region"', 'Route("region", "client"')).result
    assert re.search(r"Mixture from client-\d to region-0 was dropped", result.failures[0])


def test_a_message_to_a_server_that_is_not_there_is_named_in_the_failure():
    class Detours(Client):
        def upload(self, update):
            self.send("server-0", Message(update.round))

    result = recorded({"sharing.scheme": "none"}, actors=Cast(Detours)).result
    assert "Message from client-0 to server-0 was dropped: there is no such recipient" in result.failures[0]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"faults": [crash("region-3", [1])]}, "region-3"),
        ({"faults": [crash("server-0", [1])]}, "server-0"),
        ({"privacy.noise": "servers"}, "servers"),
        ({"defences.verify_sums": True}, "verify_sums"),
        ({"privacy.noise": "distributed", "privacy.colluding_clients": 4, "federation.min_clients": 8}, "a sum of 4"),
    ],
)
def test_what_cannot_go_with_a_protocol_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        recorded(regions(keys))


def test_options_reach_a_users_actors():
    seen = []

    class Steps(ClientSteps):
        def clip(self, batch):
            seen.append(self.options["k"])
            return super().clip(batch)

    class Reads(Server):
        def on_request(self, request):
            seen.append(self.options["k"])
            super().on_request(request)

    recorded({"actors.options": {"k": 7}}, actors=Cast(type("Own", (Client,), {"steps": Steps}), Reads))
    assert seen == [7] * 12


@pytest.mark.parametrize(("keys", "expected"), [({}, {"k": 1}), ({"actors.options": {"k": 7}}, {"k": 7})])
def test_a_class_keeps_its_own_options_unless_the_scenario_gives_some(keys, expected):
    seen = []

    class Own(Client):
        options = {"k": 1}  # noqa: RUF012

        def upload(self, update):
            seen.append(self.options)
            super().upload(update)

    recorded(keys, actors=Cast(Own))
    assert seen == [expected] * 9


def test_proceed_is_called_only_at_the_end_of_a_phase():
    counts = []

    class Counts(ParameterServer):
        def proceed(self):
            counts.append(len(self.replies))
            super().proceed()

    recorded(actors=Cast(parameter_server=Counts))
    assert counts == [3] * 6  # Each of three rounds waits for the holdings, and then for the sums.


def test_a_client_is_handed_its_own_records_under_an_audit():
    class Counts(ClientSteps):
        def clip(self, batch):
            for client in batch.clients:
                start = int(self.setup.record_counts[:client].sum())
                rows = self.learner.x[start : start + self.setup.record_counts[client]]
                assert (rows == self.learner.records_of(client)[0]).all()
            return super().clip(batch)

    assert not audit(small(), 100, actors=Cast(type("Own", (Client,), {"steps": Counts}))).violated


def test_a_check_prints_a_few_lines():
    text = str(check(small(regions(None, *COUNTS_TWICE)), examples=2))
    assert "exact-sum" in text
    assert len(repr(check(small(), examples=2))) < 100


def test_the_pages_commands_work(ddpsa):
    write("two_levels.py", EXAMPLE)
    write("regions.toml", re.search(r"```toml file\n(.*?)```", PAGE, re.DOTALL)[1])
    assert runpy.run_path("two_levels.py")["TwoLevels"]
    run = ddpsa("run", "regions.toml", "--out=run", "--json")
    assert run.json["test"]["r2"] > 0.9
    assert "the sum of client-0, client-3" in ddpsa("probe", "regions.toml", "--coalition=region-0", "--out=run").out
    assert ddpsa("report", "run").code == 0
    assert "region-0" in Path("run/report.html").read_text("utf-8")


@dataclass(frozen=True, eq=False)
class Note(CheckedMessage):
    ROUTE = Route("client", "parameter-server")
    content: object


def telling(tell):
    class Tells(Splits):
        def uploads(self, client, update):
            return [*super().uploads(client, update), ("parameter-server", Note(update.round, tell(update)))]

    return type(
        "Telling", (ThreeOfFour,), {"messages": (*ThreeOfFour.messages, Note), "client_part": lambda _: Tells()}
    )


@pytest.mark.parametrize(
    "tell",
    [lambda update: update.exact, lambda update: float(update.norms.max()), lambda update: bool(update.exact[0] > 0)],
)
def test_what_shows_an_update_before_its_noise_is_never_passed_in_silence(tell):
    assert audit(small(GAUSSIAN), 300, protocol=telling(tell)).worst_case.verdict != "consistent"
    report = check(small(), protocol=telling(tell), examples=3)
    assert [each.invariant for each in report.violations] == ["keeps-trust"] or "Note leak is unknown" in str(report)


def test_an_audit_of_the_whole_run_meets_a_late_leak_or_says_that_it_could_not():
    late = telling(lambda update: update.vector if update.round > 24 else None)
    keys = GAUSSIAN | {"privacy.noise": "distributed", "privacy.noise_multiplier": 8.0}
    for rounds in (40, 300):
        report = audit(small(keys | {"training.rounds": rounds}), 300, whole_run=True, protocol=late)
        assert report.worst_case.verdict != "consistent"
    sound = audit(small(keys | {"training.rounds": 40}), 300, whole_run=True, protocol=ThreeOfFour)
    assert sound.worst_case.verdict == "consistent"


def test_a_protocol_that_needs_every_client_is_not_blamed_for_a_sample():
    assert check(small(regions({"federation.client_rate": 0.7})), examples=5).violations == []
