"""Where and how commands run: executors, clusters, locks and progress."""
