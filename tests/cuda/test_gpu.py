"""The cases of `faltung check`, each as a test. Its runner takes all the selected ones side by side."""

import math

import pytest

from faltung.bench import workers

cuda_checks = pytest.importorskip("faltung.bench.cuda_checks")


@pytest.fixture(scope="module")
def results(request):
    selected = [item.callspec.params["check"] for item in request.session.items if item.path == request.path]
    return {result.name: result for result in workers.run_checks(selected, workers.default_workers(), math.inf)}


@pytest.mark.gpu
@pytest.mark.parametrize("check", cuda_checks.checks(), ids=lambda check: check.name)
def test_on_the_gpu(check, results):
    assert results[check.name].passed, results[check.name].detail
