"""Operating system helpers: processes, threads, memory, open files and copies of programs."""
