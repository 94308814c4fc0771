"""Turns the files in benchmark/results into the tables and plots of the docs: python -m
benchmark.report
"""
