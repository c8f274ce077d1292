"""Microkernels, and the other emitters that work on registers: copies, transforms and epilogues."""
