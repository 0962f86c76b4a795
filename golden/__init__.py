"""Answers recorded from upstream llama.cpp. Only `refengine record` writes them."""
