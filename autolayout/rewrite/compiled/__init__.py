"""Show a plan to ``torch.compile``: kernels become ``torch.ops.autolayout`` operators, and the rest is compiled.

Importing a file of this package imports Dynamo, which takes seconds. So that happens only once something is compiled.
"""
