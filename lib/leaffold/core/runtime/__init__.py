"""Process-level services: collective calls, JIT compilation, memory and forks."""
