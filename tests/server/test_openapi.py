"""Schemathesis against the OpenAPI document."""

import pytest
from hypothesis import given, settings

from quantwire_protocol.ops import OPS

schemathesis = pytest.importorskip("schemathesis")
checks = schemathesis.checks


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.slow
def test_replies_are_as_documented(server, op, mode):
    document = schemathesis.openapi.from_url(f"{server.url}/openapi.json")

    @settings(max_examples=20)
    @given(document[f"/v1/ops/{op}"]["POST"].as_strategy(mode))
    def check(case):
        wanted = [checks.not_a_server_error, checks.status_code_conformance, checks.response_schema_conformance]
        case.call_and_validate(checks=wanted)

    check()
