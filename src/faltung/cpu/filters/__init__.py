"""Filters of one array, a block at a time: it is read once, passes through the cache, and is written once."""

from faltung.cpu.filters.blocks import Filtering
from faltung.cpu.filters.polyphase import Polyphase

FILTERS, POLYPHASE = (Filtering(),), (Polyphase(),)
