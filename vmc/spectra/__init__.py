"""Spectra of a trained state.

`probed` turns an operator into words at each point, and `sources` groups those into channels. A
small cluster goes on to `lanczos`. Otherwise `growth` enlarges a `basis` of operators, whose
`tables` and `amplitudes` give the `matrices` that `sampled` solves. `assembly` then makes `poles`
of the lines, and `driver` checks them and returns the `result`.
"""
