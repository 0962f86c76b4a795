"""`refengine serve`: OpenAI's and llama-server's HTTP interfaces, as a client of the `Scheduler`.

A request passes the `guard`, is read by a route in `dialects/`, and becomes jobs in `service`. The
`worker` thread takes the scheduler's steps, and the route turns the jobs into its response. `app`
puts these together and runs them.
"""
