"""Coalition views, what they determine, attacks on them, and the privacy audit."""

from ddpsa_actors.threats.adversary import Adversary
from ddpsa_actors.threats.auditing.audit import AuditReport, audit
from ddpsa_actors.threats.probing import ProbeReport, probe
from ddpsa_actors.threats.view import View, Wiretap

__all__ = ["Adversary", "AuditReport", "ProbeReport", "View", "Wiretap", "audit", "probe"]
