"""The one table of the architectures that are read from GGUF files, by the names that llama.cpp gives them."""

from spanwise.checkpoint.gguf import deepseek4, dense, gemma, hybrids, mixtures, others
from spanwise.checkpoint.gguf.family import Family

FAMILIES: dict[str, Family] = dense.FAMILIES | gemma.FAMILIES | others.FAMILIES
FAMILIES |= mixtures.FAMILIES | hybrids.FAMILIES | deepseek4.FAMILIES
# For a file with experts, where llama.cpp has one name for both kinds of model.
WITH_EXPERTS: dict[str, Family] = mixtures.WITH_EXPERTS
