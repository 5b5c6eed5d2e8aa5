"""What the daemon hands its jobs to."""
