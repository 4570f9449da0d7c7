"""The drivers' side of moving KV blocks between replicas. Each transfer has a thread at either end."""
