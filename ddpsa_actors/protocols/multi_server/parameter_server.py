"""The parameter server's side of the multi-server protocol: name one set of clients, and reconstruct their sum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations, filterfalse

from ddpsa_actors.protocols.multi_server.defences import MultiServerDefence, multi_server_defences
from ddpsa_actors.protocols.multi_server.messages import ShareSum, SumRequest
from ddpsa_actors.rounds.events import Caught
from ddpsa_actors.rounds.parameter_server import ParameterServerBase
from ddpsa_actors.scenario.names import index_of, server_name

_MOST_COMBINATIONS = 2000


class MultiServerParameterServer(ParameterServerBase):
    def request_sums(self, holdings: dict[str, frozenset[str]]) -> None:
        """Takes the clients that each server holds, and asks every server that can for the sum over the agreed set."""
        servers = self.setup.servers
        if len(holdings) < self.threshold:
            self.abort(self._too_few("holdings", servers))
            return
        agreed = self.agree(holdings)
        missing = filterfalse(agreed.__contains__, self.cohort)
        self.left_out = {client: self._why_left_out(client, holdings) for client in missing}
        if self.include(agreed):
            holders = [server for server in servers if server in holdings and agreed <= holdings[server]]
            bounds = self.bounds if self.plan.has_server_noise else None
            self.broadcast(holders, SumRequest(self.round, self.included, bounds=bounds))
            enough = len(holders) if self._redundant_sums else self._scheme_threshold
            self.wait_for(ShareSum, holders, enough, deadlines=ShareSum.ROUTE.deadlines)

    def agree(self, holdings: dict[str, frozenset[str]]) -> frozenset[str]:
        """Takes the clients that each server holds, and returns the largest set that `threshold` servers all hold."""
        return agreed_clients(holdings, self.threshold)

    def reconstruct(self) -> None:
        """Opens the servers' sums and releases the result, or aborts if they are too few or a defence objects."""
        if len(self.replies) < self.threshold or self.setup.scheme is None:
            self.abort(self._too_few("sum", sorted(self.asked, key=index_of)))
            return
        sums: Mapping[int, ShareSum] = {index_of(server): reply for server, reply in self.replies.items()}
        for defence in self._defences:
            checked = defence.at_reconstruction(sums, self.tag_key)
            if checked.objection:
                self.report(Caught(self.round, defence.name, tuple(map(server_name, checked.accused))))
            if checked.sums is None:
                self.abort(str(checked.objection))
                return
            sums = checked.sums
        total = self.setup.scheme.reconstruct({server: each.payload for server, each in sums.items()})
        self.release(self._decode(total))

    @cached_property
    def threshold(self) -> int:
        """Returns the fewest servers with which a round completes, or 0 without sharing."""
        return self._scheme_threshold + self._redundant_sums

    @cached_property
    def _scheme_threshold(self) -> int:
        return self.setup.scheme.threshold if self.setup.scheme else 0

    @cached_property
    def _redundant_sums(self) -> int:
        return sum(each.redundant_sums for each in self._defences)

    @cached_property
    def _defences(self) -> list[MultiServerDefence]:
        return multi_server_defences(self.setup)

    def _why_left_out(self, client: str, holdings: Mapping[str, frozenset[str]]) -> str:
        lacking = [server for server in self.setup.servers if server in holdings and client not in holdings[server]]
        servers = "any server" if len(lacking) == len(holdings) else ", ".join(lacking)
        further = "".join(each.further_reason_left_out for each in self._defences)
        return f"its share did not reach {servers} in time{further}"

    def _too_few(self, what: str, servers: Iterable[str]) -> str:
        silent = ", ".join(server for server in servers if server not in self.replies)
        purpose = ", or the sum is unverifiable" if 0 < self._scheme_threshold < self.threshold else ""
        return f"no {what} came from {silent} in time, and {self.threshold} servers are needed{purpose}"


def agreed_clients(holdings: Mapping[str, frozenset[str]], threshold: int) -> frozenset[str]:
    """Returns the largest set that so many servers all hold. Ties go to the lowest client numbers.

    With very many servers the search is greedy.
    """
    held = [holdings[server] for server in sorted(holdings, key=index_of)]
    fullest = max(held, key=len)
    if held.count(fullest) >= threshold and all(each is fullest or each <= fullest for each in held):
        return fullest
    if math.comb(len(held), threshold) > _MOST_COMBINATIONS:
        return _greedy(held, threshold)
    candidates = {frozenset.intersection(*chosen) for chosen in combinations(held, threshold)}
    return min(candidates, key=lambda clients: (-len(clients), sorted(map(index_of, clients))))


def _greedy(held: Sequence[frozenset[str]], threshold: int) -> frozenset[str]:
    remaining, common = list(held), frozenset[str]().union(*held)
    for _ in range(threshold):
        overlaps = [common & each for each in remaining]
        common = max(overlaps, key=len)
        del remaining[overlaps.index(common)]
    return common
