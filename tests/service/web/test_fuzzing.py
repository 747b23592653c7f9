from tests.fuzzing import run_fuzzer


def test_generated_requests_get_responses_that_match_the_openapi_document(tmp_path):
    assert run_fuzzer(tmp_path, 15, "--phases", "examples,fuzzing") > 150
