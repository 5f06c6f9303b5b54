"""Uses every name that commit 75e2cd4 released, as its docs show, and prints what comes of it. Never edit it."""

import asyncio
import json
import logging
import threading
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from hypothesis import given, settings

import ddpsa_actors
from ddpsa_actors import (
    DdpsaError,
    InputError,
    Interrupted,
    Observer,
    Result,
    RunError,
    Scenario,
    budget,
    load_scenario,
    resume,
    resume_async,
    run,
    run_async,
)
from ddpsa_actors.studies import report, resume_sweep, sweep
from ddpsa_actors.testing import (
    INVARIANTS,
    Cast,
    CheckReport,
    Client,
    ClientSteps,
    Invariant,
    InvariantViolation,
    Outcome,
    ParameterServer,
    Server,
    Update,
    assert_invariants,
    check,
    fault_schedules,
    federations,
    messages,
    networks,
    scenarios,
    troubled,
)
from ddpsa_actors.threats import Adversary, AuditReport, ProbeReport, View, Wiretap, audit, probe

SHORT = {"training.rounds": 4, "data.samples": 300}
SERVERS = ["server-0", "server-1", "server-2"]


def short(name="paper-static", **keys):
    return load_scenario(name, SHORT | {key.replace("__", "."): value for key, value in keys.items()})


def raised(kind, call):
    try:
        call()
    except kind as error:
        return [isinstance(error, DdpsaError), str(error)]
    raise AssertionError(f"no {kind.__name__}")


def own_model_and_data():
    torch.manual_seed(0)
    x = torch.randn(300, 4)
    y = (x[:, 0] > x[:, 1]).long()
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    keys = {"data.task": "classification", "data.scale": "none", "privacy.epsilon_total": 5.0, "training.rounds": 4}
    scenario = load_scenario("sound-adaptive", keys | {"data.partition": "column", "seed": 0})
    own = {"model": model, "loss": torch.nn.CrossEntropyLoss(), "data": (x, y, torch.arange(300) % 3)}
    result = run(scenario, **own)
    assert isinstance(result, Result)
    assert isinstance(result.scenario, Scenario)
    return {
        "digests": [result.digest, asyncio.run(run_async(scenario, **own)).digest],
        "figures": [asdict(result.rounds), asdict(result.validation), result.test.accuracy, asdict(result.traffic)],
        "privacy": [result.privacy.epsilon, result.privacy.guaranteed, result.privacy.observers, result.privacy.curve],
        "rest": [result.timing.virtual_seconds, result.non_finite_records, result.folder, result.failures],
        "history": result.history,
        "model": result.model(x[:2]).tolist(),
        "threats": [probe(scenario, [SERVERS], **own).coalitions[0].learns, audit(scenario, 50, **own).violated],
    }


def scenario_objects():
    scenario = short("dp-sgd")
    derived = [scenario.servers, scenario.clip_per, scenario.clip_norm, scenario.stops_early, scenario.min_clients(3)]
    statement = budget(scenario)
    return {
        "text": [scenario.to_toml(), scenario.fingerprint(), scenario.settings(), list(scenario.expectations("run"))],
        "derived": derived,
        "budget": [statement.epsilon, statement.noise_multiplier, statement.accountants, statement.against],
        "refusal": raised(InputError, lambda: load_scenario("paper-static", {"privacy.epsilom": 1})),
    }


class Watcher(Observer):
    def __init__(self):
        self.seen = []

    def started(self, simulation):
        setup = simulation.setup
        self.seen.append([simulation.scenario.seed, setup.scenario.seed, setup.clients, list(setup.cohort(1))])
        self.seen.append([simulation.round, simulation.workbench.problem.dataset.sizes.tolist()])

    def sent(self, envelope):
        self.seen.append([envelope.sender, envelope.recipient, envelope.nbytes, envelope.sent_at, envelope.arrives_at])

    def delivered(self, envelope):
        self.seen.append([type(envelope.message).__name__, envelope.message.round, envelope.message.value_count])

    def lost(self, envelope, reason):
        self.seen.append([envelope.sender, reason])

    def ignored(self, actor, message, reason):
        self.seen.append([actor, message.round, reason])

    def crashed(self, actor, round):
        self.seen.append([actor, round])

    def measured(self, actor, reading):
        if isinstance(reading, Update):
            arrays = [reading.exact, reading.noise, reading.noisy, reading.bounds, reading.norms, *reading.shares]
            arrays.append(reading.prepared.noisy[reading.row])
            self.seen.append([actor, reading.round, *(each.tolist() for each in arrays)])
        elif isinstance(reading, Outcome):
            arrays = [reading.total, reading.released, reading.weights, reading.bounds]
            self.seen.append([each if each is None else each.tolist() for each in arrays])
            self.seen.append([reading.cohort, reading.included, reading.left_out, reading.abort_reason])

    def round_ended(self, record):
        self.seen.append(record)


def observers():
    watcher = Watcher()
    network = {"loss": 0.03, "duplicate": 0.3, "jitter_ms": 600, "client_dropout": 0.2}
    run(short(network=network, federation={"clients": 6, "clients_per_round": 4}), observers=[watcher])
    return watcher.seen


def folders():
    class Stopper(Observer):
        def round_ended(self, record):
            stop.set()

    stop = threading.Event()
    stopped = raised(Interrupted, lambda: run(short(), out="run", trace=True, observers=[Stopper()], stop=stop))
    digests = [resume("run").digest, asyncio.run(resume_async("run")).digest]
    digests.append(run(short(), out="run", overwrite=True).digest)
    grid = short().settings() | {"sweep": {"seed": [0, 1]}}
    summaries = [sweep(grid, "sweep", workers=None, scheduler=None), resume_sweep("sweep")]
    return {
        "run": [stopped, digests, str(report("run")), sorted(each.name for each in Path("run").glob("[!.]*"))],
        "sweep": [[each["digest"] for each in summary["runs"]] for summary in summaries],
    }


@dataclass(frozen=True, slots=True, eq=False)
class Receipt(messages.Message):
    count: int


@dataclass(frozen=True, slots=True, eq=False)
class Reminder(messages.Message):
    pass


class OwnSteps(ClientSteps):
    def clip(self, batch):
        return self.learner.clipped(batch._replace(weights=batch.weights * 1, bounds=batch.bounds), self.plan.clipper)

    def vote(self, clipped):
        return super().vote(clipped) * 1

    def noise(self, bounds, batch):
        streams, plan = self.setup.streams, self.plan
        own = [streams.generator("extra", client, batch.round).normal(size=plan.length) for client in batch.clients]
        common = streams.generator("dither", round=batch.round).random()
        stock = plan.client_noise(bounds, streams, batch.clients, batch.round)
        return stock + 1e-3 * np.array(own) * plan.scales(bounds[0]) + 1e-6 * common

    def share(self, encoded, scheme, batch):
        return scheme.split(encoded, self.setup.streams.words("mask", batch.clients, batch.round, scheme.random_words))


class OwnClient(Client):
    steps = OwnSteps
    remembers = (*Client.remembers, "receipts")

    def __init__(self, name, network, setup, workshop):
        super().__init__(name, network, setup, workshop)
        self.receipts = 0

    async def receive(self, sender, message):
        if isinstance(message, Receipt):
            self.receipts += message.count
            self.set_alarm(self.now + 5, Reminder(message.round))
        elif isinstance(message, Reminder):
            self.report([self.index, self.receipts, self.now])
        elif isinstance(message, messages.GlobalModel) and self.index == 0:
            self.round = message.round
            update = await self.workshop.update_for(self.index, message)
            self.report(update)
            self.upload(update)
        else:
            await super().receive(sender, message)


class OwnServer(Server):
    def on_opening(self, opening):
        self.log(logging.DEBUG, "opened", opening.round, due=opening.due)
        super().on_opening(opening)

    def on_share(self, client, share):
        super().on_share(client, share)
        self.send(client, Receipt(self.round, len(self.shares)))

    def on_request(self, request):
        self.report([self.name, self.cohort, self.has_reported, self.has_summed, self.scheme.threshold])
        self.report(self.sum_of(set(request.clients)).tolist())
        super().on_request(request)


class OwnParameterServer(ParameterServer):
    def agree(self, holdings):
        self.report([sorted(holdings), self.threshold, self.opened_at, sorted(self.asked), list(self.replies)])
        return super().agree(holdings)

    def release(self, total):
        setup, plan = self.setup, self.plan
        self.report([setup.clients, setup.servers, setup.min_clients, setup.deadline, setup.expected_cohort])
        self.report([setup.record_counts.tolist(), setup.first_weights.tolist(), setup.encoding.step])
        self.report([list(setup.cohort(self.round)), setup.expected_units(self.included), setup.scenario.servers])
        self.report([plan.placement, plan.parameters, plan.has_votes, plan.scale_per_bound, plan.vote_scale])
        self.report([plan.clipper.method, plan.clipper.order, plan.guarantee.parts, plan.first_bounds().tolist()])
        self.report([setup.streams.generator("dither", round=self.round).random(), setup.streams.integer("label")])
        self.report(setup.streams.generator("own", 0, self.round).random())
        super().release(total)


def own_actors():
    class Notes(Observer):
        def measured(self, actor, reading):
            if not isinstance(reading, Update | Outcome):
                notes.append([actor, reading])

    notes, cast = [], Cast(client=OwnClient, server=OwnServer, parameter_server=OwnParameterServer)
    result = run(short("sound-adaptive"), actors=cast, observers=[Notes()], out="own")
    again = resume("own", actors=cast)
    return [result.digest, again.digest, result.privacy.epsilon, asdict(result.traffic), notes, [*cast.replacements()]]


class EveryoneAccountedFor(Invariant):
    name = "everyone-accounted-for"

    def new_round(self):
        self.updated = set()

    def on_update(self, client, update):
        self.require(update.round == self.round <= self.setup.scenario.training.rounds, "an update of another round")
        self.updated.add(client)

    def on_outcome(self, outcome):
        if outcome.abort_reason is None:
            named = {*outcome.included, *outcome.left_out}
            self.require(named == set(outcome.cohort) >= self.updated, f"only {named} are named")


class Hasty(Server):
    def on_request(self, request):
        super().on_request(replace(request, clients=tuple(self.shares)))


def drawn(strategy):
    found = []

    @settings(max_examples=5, deadline=None, database=None, derandomize=True)
    @given(strategy)
    def collect(value):
        found.append(value)

    collect()
    return found


def property_tests():
    for scenario in drawn(scenarios(("additive", "shamir"))) + drawn(troubled(short())):
        assert_invariants(scenario, invariants=[EveryoneAccountedFor])
    tables = drawn(networks(1000.0, 3)), drawn(fault_schedules(3, 3, 1000.0, 20.0, 3))
    found = check(short(), examples=200, actors=Cast(server=Hasty), invariants=[EveryoneAccountedFor])
    assert isinstance(found, CheckReport)
    (violation,) = found.violations
    return {
        "kinds": [sorted({type(each).__name__ for each in table}) for table in tables],
        "federations": all(each.federation.clients <= 4 for each in drawn(federations(("none",), 4, 3))),
        "violation": [violation.invariant, violation.to_toml().partition("\n")[0]],
        "raised": raised(InvariantViolation, lambda: assert_invariants(violation.scenario))[0],
        "is a run error": issubclass(InvariantViolation, RunError),
        "invariants": list(INVARIANTS)[:12],
    }


class AddsItsShares(Adversary):
    def guess_updates(self, view):
        held = {}
        for client, _, share in view.messages(messages.Share):
            held.setdefault((client, share.round), []).append(share.payload)
        return {key: view.encoding.decode(view.scheme.add(shares)) for key, shares in held.items()}

    def guess_records(self, view):
        return {"client-1": np.ones((1, 2))}


def threats():
    scenario = short("sound-adaptive", probe={"trials": 50, "attacks": ["inversion", "isolation"]})
    coalitions = [SERVERS[1:], SERVERS, {"members": ["parameter-server", "client-0"], "from_round": 2}]
    probed, audited = probe(scenario, coalitions, adversary=AddsItsShares), audit(short(), trials=500)
    assert isinstance(probed, ProbeReport)
    assert isinstance(audited, AuditReport)
    wiretap = Wiretap()
    run(scenario, observers=[wiretap])
    view = wiretap.view(["client-0", "server-1"], 2)
    assert isinstance(view, View)
    return {
        "probe": [probed.rounds, probed.completed, [asdict(each) for each in probed.coalitions], [*probed.recovered]],
        "audit": [audited.observer, audited.claimed_epsilon, audited.guaranteed, audited.violated],
        "findings": [audited.worst_case.verdict, audited.own_data.trials, audited.summary["lower_bound"] > 0.3],
        "view": [view.members, view.from_round, len(view.received), len(view.sent), sorted(view.own_updates)],
        "public": [view.record_counts.tolist(), view.weights_in(3).tolist(), view.first_weights.tolist()],
        "records": view.own_records["client-0"].x.tolist(),
    }


PARTS = own_model_and_data, scenario_objects, observers, folders, own_actors, property_tests, threats

if __name__ == "__main__":
    print(json.dumps({part.__name__: part() for part in PARTS} | {"package": ddpsa_actors.__file__}))
