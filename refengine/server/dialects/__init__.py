"""A dialect turns its requests into the `Service`'s, and the jobs into its responses."""

from . import llama_server, openai

ROUTES = [*openai.ROUTES, *llama_server.ROUTES]
