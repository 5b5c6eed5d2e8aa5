"""What the benchmarks time: inferq, its bare engine, other servers and libraries."""
