"""The compiler: a step of one row as a graph, and the passes from one graph to the next.

    nodes        the one kind of node, and how a graph is walked, rewritten and printed
    simplifying  the identities that every new node goes through
    tracing      from a Python function to a graph,
    evaluation   and from a graph back to JAX
    rules        a backward written by hand, as one node
    program      what a time loop is asked to do, and the rate of each value in it

Before differentiation:

    reals        complex numbers become pairs
    products     products are parted and joined, so that the loop has few and small ones

Differentiation:

    derivatives  the programs of the forward and the backward pass
    residuals    what the one saves for the other
    retiming     and what it can do without
    linearity    where a sum over steps can be taken, and what a zero cotangent leaves

On the way to a kernel:

    affine       finds a cycle whose steps can be composed, and so run in parallel
    vocabulary   the operations that kernels have
    elementary   the others, in terms of those,
    folds        among them reductions and running sums,
    lookups      and gathers and scatters
    vectors      arrays become flat vectors,
    lanes        by following where each of their values lies,
    narrowing    and each is computed in the pieces that are used

`docs/architecture.md` follows one step through them. Nothing here knows a cell or an engine.
"""
