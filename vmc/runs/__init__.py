"""Whole runs as users start them: from Python or in a folder, new, resumed or loaded.

It imports only `config` and the rooms below that. Whatever takes a folder's path starts here.
"""
