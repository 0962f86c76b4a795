"""Checking an engine against answers recorded from upstream llama.cpp."""
