"""From a graph of tensors to a module of fused functions, by rules that look only at definitions.

`layout` drops views and orders dimensions, `fusion` groups stages, `tidy` brings a group to its simplest
form, and `assemble` makes the functions and the entry that calls them.
"""
