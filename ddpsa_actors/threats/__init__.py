"""Coalition views, what they determine, attacks on them and on trained models, and the privacy audit."""

from typing import TYPE_CHECKING

from ddpsa_actors.lazy import lazy_names
from ddpsa_actors.threats.adversary import Adversary
from ddpsa_actors.threats.auditing.audit import audit
from ddpsa_actors.threats.auditing.report import AuditReport
from ddpsa_actors.threats.probing import ProbeReport, probe
from ddpsa_actors.threats.view import View, Wiretap

if TYPE_CHECKING:
    from ddpsa_actors.threats.membership.attack import AttackReport, attack

__all__ = ["Adversary", "AttackReport", "AuditReport", "ProbeReport", "View", "Wiretap", "attack", "audit", "probe"]

__getattr__ = lazy_names(__name__, {"threats.membership.attack": ["AttackReport", "attack"]})
