"""What any loop over steps needs: blocks of steps, the log, and ways to show it.

It imports only `observables`, `presets` and the rooms below those, and knows no kind of run.
"""
