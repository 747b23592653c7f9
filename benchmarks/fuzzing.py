"""The long schemathesis run."""

import tempfile

from tests.fuzzing import run_fuzzer

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        case_count = run_fuzzer(directory, 600, "--phases", "examples,coverage,fuzzing")
    print(f"{case_count:,} generated cases: no 5xx, and no response that violates openapi.yaml.")
