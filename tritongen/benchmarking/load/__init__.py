"""The load generator. It imports only the standard library, so that more processes of it start at once.

Requests are serialized once, by tritonclient, and written straight to sockets. gRPC's own Python client spends
more time on each call than Triton spends on a small model, so the little of HTTP/2 that is needed is written here.
"""
