"""What every round does, whichever protocol carries the updates.

client.py            gradients -> clip -> noise -> encode -> upload
protocol.py          the interface of whatever takes the uploads to one agreed sum
parameter_server.py  decode -> central noise -> optimizer step
"""
