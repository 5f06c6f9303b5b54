"""An empirical lower bound on epsilon."""
