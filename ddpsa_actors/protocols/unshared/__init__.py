"""No secret sharing: each client sends its noisy update straight to the parameter server."""
