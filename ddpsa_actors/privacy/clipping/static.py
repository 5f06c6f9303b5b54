"""One public bound, which may decay."""

from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.rule import ClippingRule


class Static(ClippingRule):
    def first_bound(self, smallest: float) -> float:
        if self.settings.bound < smallest * (1 - 1e-9):
            raise InputError(
                f"The noise for clipping.bound = {self.settings.bound:g} spans too few encoding steps, so rounding "
                f"would eat it. Raise sharing.digits, or the bound to at least {smallest:.3g}."
            )
        return max(self.settings.bound, smallest)
