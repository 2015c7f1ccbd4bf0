"""What the native intake needs for a resource and scope."""

from collections.abc import Callable

from batchproc._native import ResourceScope, Rule
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.pipeline.inlet import Inlet

Source = tuple[
    ResourceScope, tuple[Rule, ...]
]  # as the rules have left them, and the rules for their records


class Sources:
    def __init__(self, inlet: Inlet, rules: Callable[[], RuleSet]) -> None:
        self._inlet = inlet
        self._rules = rules

    def of(self, resource: bytes, scope: bytes) -> Source:
        resource, scope, rules = self._rules().for_source(resource, scope)
        return self._inlet.resource_scope(resource, scope), rules
