"""The families of wavefunctions: what each suits, and how it is built, started, grown and costed.

It imports only `engine` and the rooms below that.
"""
