"""The fleet: admission, queueing, the choice of replica, failover, autoscaling, and the replica itself."""
