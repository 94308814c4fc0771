"""All that reads a run's folder, runs beside training or extends the method, once for all scripts.

    hooks.py       what a script calls; it hands over its own module
    interface.py   what the tools use of that module
    policy.py      a trained agent for your own loop
    training/      runs beside training: resume, warm start, best/, video, tracking, workers
    saved/         reads one run: checkpoints, evaluation, export, report
    experiments/   many runs: sweep, compare, statistics, plots, tables
    cvar/          training under a limit on the CVaR

The command line is `python -m distppo_tools --help`.
"""
