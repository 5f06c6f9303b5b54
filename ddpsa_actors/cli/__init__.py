"""The `ddpsa` command: parse, call, print. Heavy imports wait until the scenario is known to be good."""
