"""Own data gets secret randomness by default, and only the checkpoint of an unfinished run can repeat it."""

import base64
import json
import pickle
import secrets
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tomli_w
import torch
from broken_actors import HalvesNoise, SumsWhateverItHolds
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats
from support import GAUSSIAN, NO_NOISE, SMALL, cheat, digests, interrupt, recorded, small, tree, write

import ddpsa_actors
from ddpsa_actors.actors import Cast, Client, ClientSteps, messages
from ddpsa_actors.learning.torch_settings import seed_torch
from ddpsa_actors.runtime.streams import Key, SecretStreams
from ddpsa_actors.scenario.catalog import bundled, portable_text
from ddpsa_actors.scenario.grid import load_grid
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.studies import report, resume_sweep, sweep
from ddpsa_actors.testing import check
from ddpsa_actors.threats import attack, audit, probe

SECRET = {"privacy.randomness": "secret"}
SKELLAM = GAUSSIAN | {"privacy.mechanism": "skellam"}
MODES = {
    "local": {},
    "central": {"privacy.noise": "central"},
    "servers": {"privacy.noise": "servers"},
    "distributed": {"privacy.noise": "distributed"},
    "integer": SKELLAM,
    "correlated": GAUSSIAN | {"privacy.bands": 2},
    "records sampled": NO_NOISE | {"training.sample_rate": 0.5},
    "clients sampled": NO_NOISE | {"federation.clients": 40, "federation.clients_per_round": 10},
}


@pytest.mark.parametrize("mode", MODES)
def test_two_secret_runs_differ_where_two_seeded_ones_do_not(mode):
    seeded, again, secret, other = (ddpsa_actors.run(small(MODES[mode] | keys)) for keys in ({}, {}, SECRET, SECRET))
    assert seeded.digest == again.digest
    assert len({seeded.digest, secret.digest, other.digest}) == 3
    assert (seeded.privacy.randomness, secret.privacy.randomness) == ("seeded", "secret")
    assert secret.privacy.epsilon == seeded.privacy.epsilon


def test_they_share_the_split_the_partition_the_starting_weights_and_the_faults_but_no_mask_or_key():
    keys = {"network.loss": 0.1, "data.partition": "dirichlet", "defences.verify_sums": True}
    one, other = recorded(keys), recorded(keys | SECRET)
    assert np.array_equal(one.updates["client-1", 1].exact, other.updates["client-1", 1].exact)
    assert [each[:2] for each in one.mail] == [each[:2] for each in other.mail]
    (model, other_model), (share, other_share) = (
        [run.messages(kind)[0].message for run in (one, other)] for kind in (messages.GlobalModel, messages.Share)
    )
    assert model.key != other_model.key
    assert not np.isin(share.payload, other_share.payload).any()


def test_a_users_own_streams_are_secret_and_public_draws_are_not():
    drawn = []

    class Draws(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                streams = self.setup.streams
                own, words = streams.generator("mine", batch.clients[0], 1), streams.words("more", batch.clients, 1, 1)
                drawn.append((own.random(), words[0, 0], streams.generator("all").random(), streams.integer("ours")))
                return super().noise(bounds, batch)

    for keys in ({}, SECRET, SECRET):
        ddpsa_actors.run(small(keys | {"training.rounds": 1}), actors=Cast(client=Draws))
    assert [len(set(each)) for each in zip(*drawn, strict=True)] == [3, 3, 1, 1]


def test_a_secret_generator_is_chacha20_and_secret_noise_has_its_law():
    streams = SecretStreams(0, Key(bytes(range(32))))
    cipher = Cipher(algorithms.ChaCha20(streams._key("noise/2/5"), bytes(16)), None).encryptor()
    assert streams.generator("noise", 2, 5).bit_generator.random_raw(100).tobytes() == cipher.update(bytes(800))
    assert np.array_equal(pickle.loads(pickle.dumps(streams)).words("a", [1], 1, 3), streams.words("a", [1], 1, 3))
    run = recorded(SECRET | {"privacy.noise": "distributed", "privacy.colluding_clients": 0, "training.rounds": 200})
    sums = [sum(run.updates[f"client-{n}", round].noise for n in range(3)) for round in range(1, 201)]
    assert stats.kstest(np.ravel(sums), "laplace").pvalue > 0.01


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.long)])
def test_a_secret_run_resumes_to_the_digest_that_it_would_have_had(monkeypatch, workers):
    keys = {"training.rounds": 6, "training.sample_rate": 0.5, "federation.clients": 1100, "data.samples": 4000}
    scenario = small(SKELLAM | SECRET | keys)
    interrupt(scenario, 2)
    key = RunFolder("run").load().key.first
    resumed = ddpsa_actors.resume("run", workers=workers)
    monkeypatch.setattr("ddpsa_actors.runtime.streams.secrets.token_bytes", lambda count: key)
    assert resumed.digest == ddpsa_actors.run(scenario).digest


@pytest.mark.parametrize("keys", [{}, cheat("client-1", "scale", factor=2)])
def test_the_key_is_in_an_unfinished_checkpoint_and_in_no_other_file_log_or_report(ddpsa, keys):
    def holders(**more):
        spellings = [key, key.hex().encode(), base64.b64encode(key)[:40], str(int.from_bytes(key)).encode()]
        return [name for name, each in (tree("run") | more).items() if any(one in each for one in spellings)]

    interrupt(small(SECRET | keys | {"defences.verify_sums": True}), 1, trace=True)
    key = safetensors.numpy.load_file("run/checkpoint.safetensors")["key"].tobytes()
    assert (len(key), holders()) == (32, ["checkpoint.safetensors"])
    assert Path("run/checkpoint.safetensors").stat().st_mode & 0o077 == 0
    finished = ddpsa("resume", "run", "--log-level=debug")
    report("run")
    assert holders(terminal=(finished.out + finished.err).encode()) == []
    whole = tree("run")
    assert ddpsa("resume", "run").code == 0
    assert tree("run") == whole
    again = ddpsa("run", "run/scenario.toml", "--json").json
    assert again["digest"] != json.loads(Path("run/summary.json").read_text())["digest"]


@pytest.mark.parametrize("randomness", ["seeded", "secret"])
def test_two_runs_of_a_sweep_cancel_their_noise_only_if_seeded_and_the_sweep_says_so(randomness):
    study = SMALL | {"sweep": {"privacy.epsilon_per_round": [0.1, 0.2]}}
    keys = {"training.rounds": 1, "training.optimizer": "sgd", "privacy.randomness": randomness}
    summary = sweep(study, "sweep", overrides=keys)
    first, second = (safetensors.numpy.load_file(f"sweep/{run['folder']}/model.safetensors") for run in summary["runs"])
    clean = ddpsa_actors.run(small(keys | NO_NOISE)).model.state_dict()
    cancels = all(np.allclose(2 * second[name] - first[name], clean[name], atol=1e-7) for name in clean)
    says_so = "do not compose" in report("sweep").read_text("utf-8")
    assert cancels == says_so == bool(summary["notes"]) == (randomness == "seeded")


def test_a_secret_sweep_opens_again_without_any_key():
    whole = digests(sweep(SMALL | {"sweep": {"seed": [1, 2]}}, "sweep", overrides=SECRET))
    Path("sweep/runs/0002/summary.json").unlink()
    assert digests(resume_sweep("sweep")) == whole
    assert [RunFolder(f"sweep/runs/000{number}").load().key for number in (1, 2)] == [None, None]


def test_the_probe_the_audit_and_check_work_with_it():
    learns = [
        each.learns for each in probe(small(SECRET), [["server-0"], [f"server-{n}" for n in range(3)]]).coalitions
    ]
    assert learns == ["nothing", "updates"]
    assert audit(small(SECRET), 4000).worst_case.verdict == "consistent"
    assert audit(small(SECRET), 4000, actors=Cast(client=HalvesNoise)).violated
    assert check(small(SECRET), examples=10).violations == []
    (violation,) = check(small(SECRET), actors=Cast(server=SumsWhateverItHolds)).violations
    assert violation.scenario.privacy.randomness == "seeded"  # So that its file replays.


def test_a_seeded_statement_says_who_must_not_know_the_seed():
    seeded, secret = (ddpsa_actors.budget(small(keys)) for keys in ({}, SECRET))
    assert any("do not know the seed" in note for note in seeded.notes)
    assert not any("seed" in note for note in secret.notes)


def test_torchs_generator_gets_a_whole_secret_state_and_not_32_bits():
    def drawn(seed):
        seed_torch(seed, torch.device("cpu"))
        return torch.rand(2000)

    seed = SecretStreams(0, Key(bytes(32))).torch_seed("torch/0")
    assert torch.equal(drawn(5), drawn(5 + 2**32))
    assert torch.equal(drawn(seed), drawn(seed))
    assert (drawn(seed) != drawn(seed ^ 1 << 200)).all()
    assert stats.kstest(drawn(seed).numpy(), "uniform").pvalue > 0.01


UNSEEDED = {key: value for key, value in SMALL.items() if key not in ("seed", "data")}
OWN = UNSEEDED | {"data": {"source": "csv", "path": "t.csv", "target": "y"}}
ARRAYS = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200.0) % 3


@pytest.fixture
def table():
    return write("t.csv", "x,y\n" + "".join(f"{n / 200},{n % 3}\n" for n in range(200)))


@pytest.mark.parametrize(
    ("source", "options", "randomness"),
    [
        (lambda: UNSEEDED, {}, "seeded"),
        (lambda: "breast-cancer", {}, "seeded"),
        (lambda: write("copy.toml", portable_text(bundled()["breast-cancer"])), {}, "seeded"),
        (lambda: OWN, {}, "secret"),
        (lambda: OWN | {"seed": 0}, {}, "seeded"),
        (lambda: OWN, {"seed": 0}, "seeded"),
        (lambda: OWN, {"overrides": {"privacy.randomness": "seeded"}}, "seeded"),
        (lambda: OWN, {"seed": 0, "overrides": SECRET}, "secret"),
        (lambda: {"extends": write("base.toml", 'extends = "dp-sgd"\nseed = 3')}, {"data": ARRAYS}, "seeded"),
        (lambda: "dp-sgd", {"data": ARRAYS}, "secret"),
        (lambda: "dp-sgd", {"test_data": ARRAYS}, "secret"),
        (lambda: "dp-sgd", {"overrides": {"data": OWN["data"]}}, "secret"),
        (lambda: ddpsa_actors.load_scenario("dp-sgd"), {"data": ARRAYS}, "secret"),
        (lambda: ddpsa_actors.load_scenario(OWN), {"overrides": {"training.rounds": 2}}, "secret"),
        (lambda: ddpsa_actors.load_scenario(OWN), {"seed": 1}, "seeded"),
        (lambda: ddpsa_actors.run(UNSEEDED, data=ARRAYS).scenario, {"overrides": {"training.rounds": 2}}, "secret"),
        (lambda: write("again.toml", ddpsa_actors.load_scenario(OWN).to_toml()), {}, "secret"),
    ],
)
def test_own_data_without_a_seed_is_secret(table, source, options, randomness):
    assert ddpsa_actors.budget(source(), **options).randomness == randomness


def test_no_bundled_scenario_has_a_seed_or_a_randomness_that_own_data_could_inherit():
    files = [tomllib.loads(path.read_text("utf-8")) for path in bundled().values()]
    assert not any("seed" in each or "randomness" in each.get("privacy", {}) for each in files)


@pytest.mark.parametrize(
    ("study", "randomness"),
    [
        (OWN | {"sweep": {"training.rounds": [1, 2]}}, {"secret"}),
        (OWN | {"sweep": {"seed": [1, 2]}}, {"seeded"}),
        (OWN | {"sweep": {"variants": {"a": {"seed": 1}, "b": {"training.rounds": 1}}}}, {"seeded", "secret"}),
        ({"extends": "sound-budgets", "data": OWN["data"]}, {"secret"}),
        ({"extends": "sound-budgets"}, {"seeded"}),
    ],
)
def test_only_the_users_own_sweep_gives_a_seed(study, randomness):
    assert {cell.scenario.privacy.randomness for cell in load_grid(study).cells} == randomness


def test_guessing_a_row_and_training_again_finds_it_only_under_a_seed(monkeypatch):
    monkeypatch.setattr("ddpsa_actors.runtime.streams.secrets", secrets)  # The operating system's own keys.

    def distances(**seed):
        def weights(guess):
            y = np.concatenate([[guess], ARRAYS[1][1:]])
            result = ddpsa_actors.run(UNSEEDED, overrides={"data.split": [1, 0, 0]}, data=(ARRAYS[0], y), **seed)
            return result.model.weight.detach()

        published = weights(-2.0)
        return [float((weights(guess) - published).abs().max()) for guess in (-2.0, 2.0)]

    assert [each == 0 for each in distances(seed=0)] == [True, False]
    assert min(distances()) > 0


def test_a_finished_run_on_own_data_opens_predicts_and_can_be_attacked_repeatably(table):
    result = ddpsa_actors.run(OWN, out="run")
    assert RunFolder("run").load().key is None
    assert ddpsa_actors.resume("run").digest == result.digest != ddpsa_actors.run("run/scenario.toml").digest
    assert ddpsa_actors.load_predictor("run").predict(table).tolist() == result.predict(table).tolist()
    first = attack("run", references=2).summary
    shutil.rmtree("run/references")
    assert attack("run", references=2).summary == first


def test_probes_audits_and_checks_of_own_data_repeat_without_a_seed(table):
    def findings():
        (violation,) = check(OWN, actors=Cast(server=SumsWhateverItHolds)).violations
        unshared = {"sharing.scheme": "none", "probe.attacks": ["membership"], "probe.trials": 20}
        return probe(OWN, overrides=unshared).summary, audit(OWN, 200).summary, violation.to_toml()

    first = findings()
    assert findings() == first
    assert 'randomness = "seeded"' in first[2]


def test_a_seeded_run_says_first_that_it_is_a_simulation(ddpsa, table):
    write("own.toml", tomli_w.dumps(OWN | {"sweep": {"training.rounds": [1, 2]}}))
    for number, (seed, says_so) in enumerate([((), False), (("--set=seed=1",), True)]):
        for command in ("run", "sweep"):
            printed = ddpsa(command, "own.toml", f"--out={command}{number}", *seed).out
            assert ("simulation and not for publication" in printed.splitlines()[0]) == says_so
            assert ("not for publication" in report(f"{command}{number}").read_text("utf-8")) == says_so
        assert ("not for publication" in repr(ddpsa_actors.resume(f"run{number}")).splitlines()[0]) == says_so
