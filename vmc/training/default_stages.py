import dataclasses


def with_default_stages(request, hamiltonian):
    return (dataclasses.replace(request, model={}) if request.model is None else request), ()
