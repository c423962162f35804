"""Finds what can be fused in other people's code.

`tracing` runs a module's method on `symbols`, which write an fx graph into a `recording`, unless `bytecode` refuses the
method. `guards` holds what that graph assumed. `patterns` finds the MLPs in a graph, with `formulas` to name an
activation. `norms`, `rotary` and `attention` find the rest of a transformer layer, as `steps`, and `rewriting` applies
them all. `programs` puts these together, and `methods` chooses a program at each call. `canonical` prepares a graph
from Dynamo for the same search. `signatures` binds a call's arguments, and `scans` reads code that is never traced.
"""
