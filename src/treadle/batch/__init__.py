"""Runs a file of requests in OpenAI's batch format through the server's routes, with no socket."""
