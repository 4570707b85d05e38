"""The prefix cache, which runs on the CPU."""
