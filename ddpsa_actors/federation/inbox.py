"""The parties of a user's protocol. Each has an inbox, which deals with late and repeated messages for it."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ddpsa_actors.federation.events import Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.protocol import ClientPart
from ddpsa_actors.federation.setup import NO_OPTIONS, Setup
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.scenario.names import index_of

M = TypeVar("M", bound=Message)


class Inbox(Remembering):
    """It holds the first message of each kind and sender, from the latest round that it has heard of."""

    remembers = ("_latest", "_mail")
    _latest: int | None = None
    _mail: dict[tuple[str, str], Message]

    def got(self, kind: type[M]) -> dict[str, M]:
        """Returns this round's messages of that kind, by sender, in the order in which they came."""
        mail = {} if self._latest is None else self._mail
        return {sender: each for (sender, _), each in mail.items() if isinstance(each, kind)}

    def begin(self, round: int) -> None:
        """Is called before the first message of a round, which makes it the place to forget the last one."""

    def _is_news(self, actor: Actor, sender: str, message: Message) -> bool:
        if not self._is_current(message.round):
            actor.ignore(message, "late")
        elif (key := (sender, type(message).__name__)) in self._mail:
            actor.ignore(message, "repeated")
        else:
            self._mail[key] = message
            return True
        return False

    def _is_current(self, round: int) -> bool:
        if self._latest is None or round > self._latest:
            self._latest, self._mail = round, {}
            self.begin(round)
        return round == self._latest


class Party(Inbox, Actor):
    """This is a party of a role that your protocol brings. It can `send`, `broadcast` and `set_alarm` as any actor."""

    setup: Setup
    protocol: Any
    """Your protocol."""
    index: int
    """The number in its name."""
    options: Mapping[str, Any] = NO_OPTIONS
    """The scenario's `actors.options`."""

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network)
        self.setup, self.protocol, self.index = setup, setup.protocol, index_of(name)
        setup.give_options_to(self)

    async def receive(self, sender: str, message: Message) -> None:
        if self._is_news(self, sender, message):
            self.on_message(sender, message)

    def on_message(self, sender: str, message: Any) -> None:
        """Handles a message or an alarm that is neither late nor repeated. `got` already has it."""
        raise NotImplementedError(f"{type(self).__name__} must define on_message(sender, message).")


class Peer(Inbox, ClientPart):
    """This is a protocol's part in a client that also gets messages. They may come before the model does.

    What `uploads` addresses to the client itself stays off the network, and arrives at once.
    """

    def on_message(self, client: Any, sender: str, message: Any) -> None:
        """Handles a message that is no model, and is neither late nor repeated. `got` already has it."""

    def request_in(self, client: Any, sender: str, message: Message) -> GlobalModel | None:
        if not isinstance(message, GlobalModel):
            if self._is_news(client, sender, message):
                self.on_message(client, sender, message)
        elif self._is_current(message.round):
            return super().request_in(client, sender, message)
        else:
            client.ignore(message, "late")
        return None

    def upload(self, client: Any, update: Update) -> None:
        outbox = list(self.uploads(client, update))
        client.send_all(each for each in outbox if each[0] != client.name)
        for own in (message for recipient, message in outbox if recipient == client.name):
            self.request_in(client, client.name, own)
