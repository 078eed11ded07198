"""The kernels that a function would call, for tests that call or compile them by themselves."""

from jaxrnn.engines.cpu import engine
from jaxrnn.graphs import nodes, tracing


def generated(function, *args, target):
    """For each pass of `function(*args)`, by its name: its kernel's generator."""
    ops = [
        n.params["op"]
        for n in nodes.ordered(tracing.trace(function, *args).graph.outputs)
        if n.op == "jaxrnn"
    ]
    forms = {op.work: engine.form_of(op.loop.program, op.loop.time_major, target)[0] for op in ops}
    return {work: engine.generate.__wrapped__(form) for work, form in forms.items()}
