"""SecAgg+, which is secure aggregation with one server. Start with protocol.py."""
