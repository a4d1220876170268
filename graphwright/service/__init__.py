"""The gRPC server, its client, and the pool of worker processes that batch jobs share."""
