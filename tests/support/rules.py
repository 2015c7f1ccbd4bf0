"""The manual's rules, and the Collector's processors that do the same."""

import importlib.util

import pytest

from batchproc.otlp.requests import field_values
from batchproc.otlp.rules.compiled import RuleSet
from batchproc.settings.rules import for_daemon
from tests.support.manual import blocks

needs_re2 = pytest.mark.skipif(not importlib.util.find_spec("re2"), reason="RE2 is not installed")

(EXAMPLE,) = blocks("rules.md", "toml")
CARD = "4111111111111111"


def write_example(folder, percent=10):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "rules.toml").write_text(EXAMPLE.replace("percent = 10", f"percent = {percent}"))
    return path


def add_equivalents(collector, percent=10):
    """For spans with no events, links or nested values, which would take it more statements."""
    removed = "(?i)password|^http[.]request[.]header[.]authorization$$"
    statements = [
        f'delete_matching_keys(span.attributes, "{removed}")',
        'replace_all_patterns(span.attributes, "value", "\\\\d{16}", "***")',
        'replace_pattern(span.name, "\\\\d{16}", "***")',
        "truncate_all(span.attributes, 4096)",
    ]
    key = 'resource.attributes["deployment.environment.name"]'
    groups = [{"statements": statements}, {"statements": [f'set({key}, "staging") where {key} == nil']}]
    processors = {
        "filter": {"trace_conditions": ['IsMatch(span.attributes["url.path"], "^/health")']},
        "transform": {"trace_statements": groups},
        "probabilistic_sampler": {"mode": "equalizing", "sampling_percentage": percent},
    }
    collector.config["processors"] |= processors
    pipelines = collector.config["service"]["pipelines"]
    pipelines["traces"] = pipelines["traces"] | {"processors": list(processors)}
    return collector


def apply(rules, signal, message):
    """The request after the rules, and what they dropped."""
    request, dropped = RuleSet(for_daemon(rules), signal).apply(message.SerializeToString())
    return type(message).FromString(request), dropped


def records_of(message):
    scopes = [scope for resource in field_values(message, 1) for scope in field_values(resource, 2)]
    return [record for scope in scopes for record in field_values(scope, 2)]
