"""Where an actor's task waits for mail."""

import asyncio

from ddpsa_actors.runtime.messages import Envelope


class Mailbox:
    """A queue for one reader. An `asyncio.Queue` takes 4 kB, which is more than the rest of a client."""

    __slots__ = ("_deliveries", "_waiter")

    def __init__(self) -> None:
        self._deliveries: list[list[Envelope]] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, envelopes: list[Envelope]) -> None:
        """Leaves all of one instant's mail."""
        self._deliveries.append(envelopes)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        self.put([])

    async def get(self) -> list[Envelope]:
        """The next delivery, which is empty once the mailbox is closed."""
        if not self._deliveries:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self._deliveries.pop(0)
