"""The commands, the benchmark and the profiler. They use the core, which never imports them."""
