"""What you need to write a mechanism or a clipping rule of your own."""

from ddpsa_actors.privacy.clipping import ClippingRule
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest, PureMechanism

__all__ = ["ClippingRule", "Mechanism", "NoiseRequest", "PureMechanism"]
