"""What the native intake needs for a resource and scope."""

from functools import lru_cache

from batchproc._native import ResourceScope, Rule
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.pipeline.inlet import Inlet

REMEMBERED = 1024

Source = tuple[
    ResourceScope, tuple[Rule, ...]
]  # as the rules have left them, and the rules for their records


class Sources:
    def __init__(self, inlet: Inlet, rules: RuleSet) -> None:
        self._inlet = inlet
        self._after_rules = lru_cache(REMEMBERED * bool(rules.compiled))(rules.for_source)

    def of(self, resource: bytes, scope: bytes) -> Source:
        resource, scope, rules = self._after_rules(resource, scope)
        return self._inlet.resource_scope(resource, scope), rules
