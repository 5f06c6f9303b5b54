"""Uses every name that commit f4fdcfa added, as its docs show, and prints what comes of it. Never edit it."""

import json
import math
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from hypothesis import given, settings
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, Observer, budget, load_predictor, load_scenario, replace_batch_norm, resume, run
from ddpsa_actors.mechanisms import ClippingRule, Mechanism, NoiseRequest, PureMechanism
from ddpsa_actors.studies import sweep
from ddpsa_actors.testing import (
    INVARIANTS,
    Cast,
    Client,
    ClientSteps,
    Invariant,
    InvariantViolation,
    Outcome,
    ParameterServer,
    Server,
    ServerNoise,
    Update,
    assert_invariants,
    check,
    federations,
    messages,
    scenarios,
    troubled,
)
from ddpsa_actors.threats import Adversary, Wiretap, audit, probe

SHORT = {"training.rounds": 4, "data.samples": 300}
GAUSSIAN = {"privacy.mechanism": "gaussian", "privacy.noise_multiplier": 2.0, "privacy.delta": 1e-5}
SERVERS = ["server-0", "server-1", "server-2"]


def short(keys=None):
    return load_scenario("paper-static", SHORT | (keys or {}))


def listed(value):
    return value if value is None else value.hex() if isinstance(value, bytes) else value.tolist()


def command(*arguments):
    finished = subprocess.run([sys.executable, "-m", "ddpsa_actors", *arguments], capture_output=True, text=True)
    return [finished.returncode, json.loads(finished.stdout)]


class Logistic(PureMechanism):
    def draw(self, request):
        assert isinstance(request, NoiseRequest)
        return request.sampled(lambda generator: generator.logistic(size=request.length))

    def log_density(self, distance):
        return -distance - 2 * np.log1p(np.exp(-distance))


class Normal(Mechanism):
    order = 2

    def draw(self, request):
        return self.draw_part(request, 1)

    def draw_part(self, request, parts):
        return request.sampled(lambda generator: generator.normal(size=request.length)) / math.sqrt(parts)

    def rdp_curve(self, level, orders):
        return orders / (2 * level**2)

    def gaussian_mu(self, level):
        return 1 / level


class Geometric(PureMechanism):
    is_integer, least_steps, most_steps = True, 1.0, 1e9

    def draw_steps(self, request, scales, parts):
        chances, shape = -np.expm1(-1 / scales), (2, request.length)
        return request.sampled(lambda generator: np.subtract(*generator.negative_binomial(1 / parts, chances, shape)))


class Shrinking(ClippingRule):
    vote_share = 0.2

    def first_bound(self, smallest):
        return max(smallest, 2 * self.settings.bound)

    def next_bounds(self, bounds, mean_votes):
        return bounds * np.exp(-0.1 * mean_votes.clip(-1, 1))

    def factors(self, norms, bounds):
        return bounds / (norms + 0.5)


class OwnMean(ClippingRule):
    reads_records = True

    def own_bounds(self, norms, sizes):
        return np.array([each.mean(axis=1) for each in np.split(norms, np.cumsum(sizes)[:-1], axis=1)])


def own_mechanisms():
    normal = {"privacy.noise_multiplier": 2.0, "privacy.delta": 1e-5, "privacy.noise": "distributed"}
    found = []
    for own in (
        {"mechanism": Logistic, "overrides": {"privacy.noise": "central"}},
        {"mechanism": Normal(), "clipping": Shrinking, "overrides": normal},
        {"mechanism": Geometric, "overrides": {"privacy.noise": "servers", "sharing.bits": 32}},
        {"clipping": OwnMean()},
    ):
        statement, result = budget(short(), **own), run(short(), **own)
        found.append([result.digest, result.wraps, statement.epsilon, statement.guaranteed, statement.unverified])
        assert_invariants(short(), **own)
    report = audit(short(), 200, whole_run=True, mechanism=Normal, overrides=normal)
    is_within_claim = 0 <= report.mu_lower_bound < report.claimed_mu  # f4fdcfa drew the noise at a wrong length.
    found.append([report.claimed_mu, is_within_claim, report.whole_run, report.nominal, report.unverified])
    study = short().settings() | {"sweep": {"privacy.mechanism": ["laplace", "custom"]}}
    return [found, [each["digest"] for each in sweep(study, "logistic", mechanism=Logistic)["runs"]]]


def tables_and_predictions():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(50, 9, 200), "ward": random.choice(["a", "b", "c"], 200)})
    table = table.assign(site=np.arange(200) % 4, ill=np.where(table.age > 50, "yes", "no"))
    table.loc[::9, "age"] = np.nan
    data = {"task": "classification", "target": "ill", "positive": ["yes"], "class_weights": {"1": 2}}
    data |= {"partition": "column", "client_column": "site", "missing": "fill", "scale": "standard"}
    scenario = {"seed": 0, "data": data, "training": {"rounds": 4}, "clipping": {"method": "static"}}
    scenario["privacy"] = {"epsilon_total": 8.0}
    own = {"data": table[:120], "validation_data": table[120:160], "test_data": table[160:]}
    own["metrics"] = {"called_ill": lambda outputs, targets: outputs.argmax(1).double().mean()}
    result = run(scenario, out="wards", **own)
    table[:6].to_csv("new.csv", index=False)
    predictor, test = load_predictor("wards"), result.test
    return {
        "digests": [result.digest, resume("wards", **own).digest],
        "metrics": [test.auc, test.f1, test.balanced_accuracy, test.mae, test.called_ill, result.by_client],
        "summary": [result.summary["missing"], result.warnings == result.summary["warnings"]],
        "predicted": [listed(each.predict(table[:6])) for each in (result, predictor)],
        "chances": [listed(each.predict_proba("new.csv")) for each in (result, predictor)],
        "command": command("predict", "wards", "new.csv", "--json")[1]["predictions"],
    }


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, left, right):
        return self.layers(torch.cat([left, right], dim=1))


def own_models():
    torch.manual_seed(0)
    x, model = {"left": torch.randn(90, 2), "right": torch.randn(90, 3)}, replace_batch_norm(TwoInputs())
    own = {"model": model, "data": (x, x["left"].sum(1)), "penalty": lambda net: net.layers[0].weight.square().sum()}
    recipe = {"training.schedule": "cosine", "training.warmup_rounds": 1, "training.weight_decay": 0.01}
    steps = {"training.local_steps": 2, "training.proximal": 0.1}
    keys = [recipe, steps, steps | {"privacy.unit": "client"}]
    return [run(short(), overrides=each | {"seed": 0}, **own).digest for each in keys]


class Notes(Observer):
    def __init__(self):
        self.seen = []

    def delivered(self, envelope):
        extras = [getattr(envelope.message, name, None) for name in ("key", "tags", "digest", "bounds")]
        self.seen.append([envelope.nbytes, getattr(envelope.message, "bits", None), *map(listed, extras)])

    def measured(self, actor, reading):
        if isinstance(reading, ServerNoise):
            self.seen.append([actor, reading.round, listed(reading.noise), listed(reading.encoded)])
        elif isinstance(reading, Update):
            self.seen.append([reading.losses, listed(reading.noise_in_steps), list(map(listed, reading.tags or ()))])
            self.seen.append([listed(each.noise) for each in reading.releases])
        elif isinstance(reading, list):
            self.seen.append([actor, reading])


@dataclass(frozen=True, slots=True, eq=False)
class SignedShare(messages.Share):
    pass


class NamedSteps(ClientSteps):
    """Calls the built-in methods by their class, and not through super()."""

    def prepare(self, batch):
        self.setup.streams.words("mine", batch.clients, batch.round, 1)
        assert self.tag_key is None or len(self.tag_key) == 32
        return ClientSteps.prepare(self, batch)

    def clip(self, batch):
        first = int(self.setup.record_counts[: batch.clients[0]].sum())
        assert len(self.learner.x[first : first + 2]) == len(self.learner.y[first : first + 2]) == 2
        return ClientSteps.clip(self, batch)


class NamedClient(Client):
    steps = NamedSteps

    def upload(self, update):
        self.report([listed(self.digest), self.index])
        Client.upload(self, update)
        if self.setup.servers:
            self.send("server-0", SignedShare(self.round, update.shares[0]))


class NamedServer(Server):
    def begin(self, round):
        Server.begin(self, round)

    def report_holdings(self):
        self.report([sorted(self.shares), sorted(self.tags), sorted(self.digests)])
        Server.report_holdings(self)

    def noise(self, bounds):
        return Server.noise(self, bounds) * 2


class NamedParameterServer(ParameterServer):
    def open_round(self, round):
        ParameterServer.open_round(self, round)
        self.report([listed(self.tag_key), self.threshold, self.awaited.__name__, self.enough])

    def proceed(self):
        self.report(["proceed", sorted(self.replies)])
        ParameterServer.proceed(self)

    def request_sums(self, holdings):
        self.report(["request_sums", sorted(holdings)])
        ParameterServer.request_sums(self, holdings)

    def agree(self, holdings):
        return ParameterServer.agree(self, holdings) - {"client-3"}

    def reconstruct(self):
        self.report(["reconstruct", self.left_out])
        ParameterServer.reconstruct(self)

    def add_plain_updates(self):
        self.report(["add_plain_updates"])
        ParameterServer.add_plain_updates(self)

    def end_round(self, **outcome):
        self.report([sorted(outcome), sorted(self.optimizer), listed(self.weights), listed(self.bounds)])
        ParameterServer.end_round(self, **outcome)


class Inherits(ParameterServer):
    def reconstruct(self):
        self.report([isinstance(self, ParameterServer), type(self).__name__])
        super().reconstruct()

    def add_plain_updates(self):
        self.report([len(self.replies)])
        super().add_plain_updates()


def own_actors():
    found = []
    for keys in (
        {"defences": {"verify_sums": True, "same_model": True}},
        {"sharing": {"scheme": "shamir", "threshold": 2}, "defences.verify_sums": True},
        GAUSSIAN | {"privacy.mechanism": "skellam", "privacy.noise": "servers", "sharing.bits": 20},
        {"sharing.scheme": "none", "training.local_steps": 2},
    ):
        for cast in (Cast(NamedClient, NamedServer, NamedParameterServer), Cast(parameter_server=Inherits)):
            notes = Notes()
            result = run(short(keys | {"federation.clients": 4}), actors=cast, observers=[notes])
            found.append([result.digest, asdict(result.traffic), result.privacy.unverified, notes.seen])
    return found


def own_cheats():
    Path("mine.py").write_text(
        "from ddpsa_actors.testing import Server\n"
        "class Forgets(Server):\n"
        "    def sum_of(self, clients): return super().sum_of(clients - {'client-0'})\n"
    )
    adversaries = [{"actors": ["server-0"], "does": "mine.py:Forgets", "rounds": [2]}]
    scenario = short({"adversaries": adversaries, "defences.verify_sums": True})
    result = run(scenario)
    derived = [sorted(scenario.cheaters()), scenario.without_adversaries().adversaries, scenario.colluding_servers]
    derived += [scenario.releases_per_round, scenario.device_names, scenario.saves_frozen]
    return [result.adversaries, result.summary["defences"], result.summary["damage"], derived]


class ServersAddNoise(Invariant):
    name = "servers-add-noise"

    def new_round(self):
        self.added = set()

    def on_server_noise(self, server, added):
        self.added.add(server)

    def on_outcome(self, outcome):
        assert isinstance(outcome, Outcome)
        self.require(self.added == set(self.setup.servers), "a server added none")


class Hasty(Server):
    def on_request(self, request):
        super().on_request(replace(request, clients=(*self.shares,)[1:]))


def broken(call):
    try:
        call()
    except InvariantViolation as violation:
        return [violation.invariant, violation.round]
    except InputError:
        return "refused"
    return None


def property_tests():
    drawn = []

    @settings(max_examples=4, deadline=None, database=None, derandomize=True)
    @given(
        scenarios(all_modes=True, cheats=True, devices=True),
        federations(all_modes=True),
        troubled(short(), cheats=True, devices=True),
    )
    def holds(one, another, a_third):
        drawn.append([broken(lambda each=each: assert_invariants(each)) for each in (one, another, a_third)])

    holds()
    by_noise = [short({"privacy.noise": each}) for each in ("servers", "local")]
    alone = [INVARIANTS["counted-once"](), INVARIANTS["one-set"]()]
    return {
        "drawn": sorted({json.dumps(each) for each in drawn}),
        "own": [broken(lambda each=each: assert_invariants(each, invariants=[ServersAddNoise])) for each in by_noise],
        "alone": broken(lambda: run(short(), actors=Cast(server=Hasty), observers=alone)),
        "unshared": broken(lambda: run(short({"sharing.scheme": "none"}), observers=alone)),
        "check": len(check(short(), examples=5, cheats=True, devices=True).violations),
        "command": command("check", "server-crash-shamir", "--cheats", "--devices", "--examples=3", "--json")[0],
    }


class AddsItsShares(Adversary):
    def guess_updates(self, view):
        held = {}
        for client, _, share in view.messages(messages.Share):
            held.setdefault((client, share.round), []).append(share.payload)
        return {key: view.encoding_in(key[1]).decode(view.scheme.add(shares)) for key, shares in held.items()}


class AlsoInTheClear(Client):
    def upload(self, update):
        super().upload(update)
        self.send("parameter-server", messages.PlainUpdate(self.round, update.noisy))


def threats():
    scenario = short(GAUSSIAN | {"privacy.noise": "servers", "sharing.bits": 24, "probe.trials": 50})
    probed = probe(scenario, [SERVERS[1:], SERVERS], adversary=AddsItsShares)
    leaky = probe(short({"probe.trials": 50}), [["parameter-server"]], actors=Cast(client=AlsoInTheClear))
    wiretap = Wiretap()
    run(scenario, observers=[wiretap])
    view = wiretap.view(["server-1", "client-0"])
    return {
        "probe": [[asdict(each) for each in report.coalitions] + report.unverified for report in (probed, leaky)],
        "view": [sorted(view.own_noise), listed(view.common_bounds[2]), listed(view.weights_in(2, "client-0"))],
        "command": command("audit", "dp-sgd", "--whole-run", "--trials=100", "--set=training.rounds=3", "--json")[0],
    }


PARTS = own_mechanisms, tables_and_predictions, own_models, own_actors, own_cheats, property_tests, threats

if __name__ == "__main__":
    print(json.dumps({part.__name__: part() for part in PARTS} | {"package": ddpsa_actors.__file__}))
