"""What the keys of [lattice] meant in folders of format 1. Nothing here needs JAX."""

from vmc.support.tables import Table, flattened


def former_meanings(config: Table) -> Table:
    """The dotted keys with which a config of format 1 means today what it meant then.

    A pair that was joined twice counted once, a bond to a site's own image never, and sites that
    the user listed took no phase from a twist.
    """
    given, keys = flattened(config), Table()
    if "lattice.extent" in given and given.get("lattice.double_bonds") in (None, True):
        keys["lattice.double_bonds"] = "nearest" if given.get("lattice.double_bonds") else False
    if "lattice.twist" in given and "lattice.own_phases" not in given:
        keys["lattice.own_phases"] = True
    return keys
