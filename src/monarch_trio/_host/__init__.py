"""The host daemon: it starts, watches and reaps procs, and runs no user code."""
