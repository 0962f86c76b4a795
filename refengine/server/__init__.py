"""`refengine serve`: OpenAI's and llama-server's HTTP interfaces, as a thin layer over `Generator`.

A request passes the `guard`, is read into one of the classes in `bodies`, and becomes completions
in `service`. The `worker` thread computes them, and a route in `openai_routes` or `llama_routes`
turns them into the response. `app` puts these together and runs them.
"""
