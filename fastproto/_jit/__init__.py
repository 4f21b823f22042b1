"""Compilation, threads, progress and memory: everything that is not about distances."""
