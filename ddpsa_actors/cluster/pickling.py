"""Packs a user's objects for workers."""

import cloudpickle

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.scenario.user_code import loaded_modules


def pickled_for_workers(objects: object) -> bytes:
    for module in loaded_modules():  # No worker can import a scenario's own files.
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(objects)
    except Exception as error:
        raise InputError(
            f"The model, the loss or the data cannot be sent to Dask workers: {describe(error)}"
        ) from error
