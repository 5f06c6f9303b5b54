"""What a coalition's mail determines under the multi-server protocol: shares, sums of shares, and opened proofs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ddpsa_actors.arrays import Words
from ddpsa_actors.federation.protocol import Findings, Observation, OwnSecrets, Reader
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.protocols.multi_server.messages import Share, ShareSum, SumRequest
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import index_of, role_of
from ddpsa_actors.sharing.schemes import Scheme


class ShareReader(Reader):
    def __init__(self, scheme: Scheme, setup: Setup) -> None:
        self._scheme, self._setup = scheme, setup

    def read(self, mail: Iterable[Envelope], secrets: OwnSecrets) -> Findings:
        """The first share or sum on each link counts, as it does for the party that gets it."""
        found, requests = Findings(), dict[tuple[int, str], tuple[str, ...]]()
        shares, sums = dict[tuple[int, str, int], Words](), dict[tuple[int, str], Words]()
        for envelope in mail:
            sender, recipient, message, _, _ = envelope
            is_for_server = role_of(recipient) == "server"
            if (
                isinstance(message, Share)
                and is_for_server
                and (message.round, sender, index_of(recipient)) not in shares
            ):
                shares[message.round, sender, index_of(recipient)] = self._scheme.expand(message.payload)
            elif isinstance(message, ShareSum) and (message.round, sender) not in sums:
                sums[message.round, sender] = message.payload
            else:
                found.unread.append(envelope)
            if isinstance(message, SumRequest):
                requests[message.round, recipient] = tuple(message.clients)
                if self._setup.plan.has_server_noise and message.bounds is not None:
                    found.noise_bounds.append((message.round, message.bounds))
        for (round, client, server), share in shares.items():
            found.observations.append(Observation(round, (client,), server, share))
        for (round, name), total in sums.items():
            clients = requests.get((round, name), ())
            found.observations.append(Observation(round, clients, index_of(name), total, is_sum=True))
        return found

    def masks_on_proofs(
        self, mail: Sequence[Envelope], encoded: Mapping[tuple[str, int], Words]
    ) -> Iterator[tuple[str, int, Words]]:
        from ddpsa_actors.protocols.multi_server.norm_proofs import NormProofs, masks_on_wires

        for defence in self._setup.protocol.defences:
            if isinstance(defence, NormProofs):
                yield from masks_on_wires(defence.pine, mail, encoded)
