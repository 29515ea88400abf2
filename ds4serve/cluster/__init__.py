"""Ray Serve: the replicas, and the gateway's way to them."""
