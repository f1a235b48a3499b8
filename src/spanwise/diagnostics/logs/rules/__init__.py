"""The rules, by cause. `phrases.py` gives the notation of what they say, and `rule.py` their conditions."""

from spanwise.diagnostics.logs.rules import devices, kernels, models, sizes, software

RULES = (*devices.RULES, *kernels.RULES, *sizes.RULES, *software.RULES, *models.RULES)
