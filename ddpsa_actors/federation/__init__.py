"""A run is a sequence of private sums, and `private_sum.py` shows one from end to end.

query.py     what is summed, and what the sum is used for; training.py has the query that trains a model
protocol.py  how the clients' updates become one sum; the package `protocols` has three ways
setup.py     who contributes, and when; buffering.py has the rounds that wait for no cohort
"""
