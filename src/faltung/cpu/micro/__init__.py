"""Emitters that work on registers: the product, the stencil, copies, transforms and epilogues."""
