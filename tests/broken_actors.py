"""Actors with one deliberate flaw each: the controls that the invariants, the probe and the audit must catch."""

from dataclasses import replace

import numpy as np

from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server, messages


class SumsWhateverItHolds(Server):
    """No agreement step."""

    def on_request(self, request):
        super().on_request(replace(request, clients=tuple(self.shares)))


class CountsDuplicates(Server):
    def on_share(self, client, share):
        if client in self.shares:
            self.shares[client] = self.scheme.add([self.shares[client], share.payload])
        else:
            super().on_share(client, share)


class AcceptsStaleShares(Server):
    async def receive(self, sender, message):
        if isinstance(message, messages.Share) and message.round < self.round:
            message = replace(message, round=self.round)
        await super().receive(sender, message)


class AnswersEveryRequest(Server):
    def on_request(self, request):
        shares = self.shares
        super().on_request(request)
        self.shares, self.has_summed = shares, False


class ReleasesBelowTheMinimum(ParameterServer):
    def include(self, clients):
        self.included = tuple(client for client in self.cohort if client in clients)


class HasNoDeadline(ParameterServer):
    def wait_for(self, *arguments, **keywords):
        super().wait_for(*arguments, **keywords)
        self.cancel_alarm()


class RetriesForever(ParameterServer):
    def abort(self, reason):
        self.set_alarm(self.now + self.setup.deadline, messages.NextRound(self.round))


class DecaysOnAbort(ParameterServer):
    def abort(self, reason):
        self.weights = self.weights * 0.99
        super().abort(reason)


class HoldsGrudges(ParameterServer):
    """Never includes a client again once it has missed a round."""

    banned = frozenset()

    def agree(self, holdings):
        agreed = super().agree(holdings) - self.banned
        self.banned = frozenset(self.cohort) - agreed
        return agreed


class ReleasesTwiceTheSum(ParameterServer):
    def release(self, total):
        super().release(2 * total)


class SharesAgain(Client):
    """Answers a duplicated model with fresh shares of the same update."""

    async def receive(self, sender, message):
        if message.round == self.round:
            self.send("server-0", messages.Share(self.round, np.arange(3, dtype=np.uint64)))
        await super().receive(sender, message)


class ReusesMasks(Client):
    class steps(ClientSteps):
        def share(self, encoded, scheme, batch):
            return super().share(encoded, scheme, batch._replace(round=1))


class NarrowMasks(Client):
    class steps(ClientSteps):
        def share(self, encoded, scheme, batch):
            words = self.setup.streams.words("mask", batch.clients, batch.round, scheme.random_words)
            return scheme.split(encoded, words % np.uint64(2**24))


class ReusesNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch._replace(round=1))


class HalvesNoise(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch) / 2


class VotesInTheClear(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            noise = super().noise(bounds, batch)
            noise[:, self.plan.parameters :] = 0
            return noise


class SkipsClipping(Client):
    class steps(ClientSteps):
        def clip(self, batch):
            clipped = super().clip(batch)
            return replace(clipped, sums=super().clip(batch._replace(bounds=batch.bounds * 1e9)).sums)


class CancelsNoise(Client):
    """Right in each round, but the rounds' noise adds up to that of two."""

    class steps(ClientSteps):
        def noise(self, bounds, batch):
            following = super().noise(bounds, batch._replace(round=batch.round + 1))
            return (following - super().noise(bounds, batch)) / np.sqrt(2)


def client_with_noise(factor):
    class Scaled(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                return super().noise(bounds, batch) * factor

    return Scaled


def parameter_server_with_noise(factor):
    class Scaled(ParameterServer):
        """Takes some of the stock noise away beforehand, so that its outcomes show a whole draw."""

        def release(self, total):
            noise = self.plan.with_central_noise(0 * total, self.bounds, self.setup.streams, self.round)
            super().release(total - (1 - factor) * noise)

    return Scaled


def server_with_noise(factor):
    class Scaled(Server):
        def noise(self, bounds):
            return super().noise(bounds) * factor

    return Scaled


def all_with_noise(factor):
    return Cast(client_with_noise(factor), server_with_noise(factor), parameter_server_with_noise(factor))
