"""The code that runs on a target. It is sent there as source.

So it imports only itself (relatively), the standard library of Python 3.8, NumPy and the runtimes.
"""
