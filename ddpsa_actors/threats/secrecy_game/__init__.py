"""Can a coalition tell apart two worlds that have the same aggregate?"""
