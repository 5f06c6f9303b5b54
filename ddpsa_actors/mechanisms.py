"""What you need to write a mechanism, a clipping rule or a compressor of your own."""

from ddpsa_actors.privacy.clipping import ClippingRule
from ddpsa_actors.privacy.compression import Compressor
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest, PureMechanism

__all__ = ["ClippingRule", "Compressor", "Mechanism", "NoiseRequest", "PureMechanism"]
