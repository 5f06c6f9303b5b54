"""The keywords that `run` and its relatives share, as `help` and the reference list them."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

KEYWORDS = {
    "seed": "Replaces the scenario's seed.",
    "overrides": 'Sets dotted keys, as --set does: `{"training.rounds": 50}`.',
    "model": "A torch module in place of [model]. It is copied, and keeps its weights and its dtype.",
    "loss": "A function of (outputs, targets). A record's loss is what it gives for a batch of that record alone.",
    "penalty": "A function of the model alone, which is added to the mean loss.",
    "data": "A DataFrame, a dataset, a DataLoader, (x, y) or (x, y, client), or a list with one entry for each client. "
    "[data] still splits and scales it.",
    "persons": "An id for each record of `data`, or a list of those for each client. A person is then the unit.",
    "validation_data": "The whole validation set, in any form that `data` takes.",
    "test_data": "The whole test set, in any form that `data` takes.",
    "metrics": "Further metrics by name, each a function of all the outputs and targets of a held-out set.",
    "mechanism": "A `Mechanism` or its class, in place of the scenario's noise. Epsilon is then an unverified claim.",
    "clipping": "A `ClippingRule` or its class, in place of the scenario's. Epsilon is then an unverified claim.",
    "compressor": "A `Compressor` or its class, in place of the scenario's. It does not weaken epsilon.",
    "optimizer": "A function of (parameters, lr, **options) that returns a torch optimizer for the parameter server.",
    "algorithm": "An `Algorithm` or its class, for client-level privacy. It does not weaken epsilon.",
    "protocol": "A `Protocol` or its class, in place of sharing.scheme. Epsilon is then an unverified claim.",
    "actors": "A `Cast` with your classes for the parties. Epsilon is then an unverified claim.",
    "observers": "Instances of `Observer` that watch the run.",
    "workers": "Starts a Dask cluster of this many processes on this machine.",
    "scheduler": "The address of a running Dask scheduler.",
    "stop": "A `threading.Event`. Once it is set, the work is saved after this round and `Interrupted` is raised.",
    "on_progress": "A function that is called with the number of runs that have ended, and their total.",
}


def takes(arguments: Any) -> Callable[[Function], Function]:
    """Spells out the keys of a function's TypedDict of keywords, in its signature and at the end of its docstring."""
    names = sorted(arguments.__optional_keys__, key=list(KEYWORDS).index)

    def spelled_out(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        shared = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
        # The annotations are for type checkers. Spelled out, they would bury the names.
        plain = [each.replace(annotation=each.empty) for each in (*own, *shared)]
        vars(function)["__signature__"] = inspect.Signature(plain)
        listed = [name for name in KEYWORDS if name in names or name in signature.parameters]
        lines = (textwrap.fill(f"  {name}: {KEYWORDS[name]}", 112, subsequent_indent=" " * 6) for name in listed)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])
        return function

    return spelled_out
