"""All that reads a run's folder, runs beside training or extends the method, once for every script.

A script calls `hooks`, and hands over its own module. `interface.Script` lists what the tools may use of it.
The command line is `python -m distppo_tools --help`.
"""
