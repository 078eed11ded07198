"""A cell's step as a graph, from which each kernel makes its code.

graph     the forward and the backward step
nodes     the values in them
tracing   how a jaxpr becomes those
"""
