"""The entry point of a training run's process, which `Trainer` starts."""

import logging
import os
import pickle
import shutil
import signal
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

_NICENESS = 10


def main() -> None:
    """Execute one run on one core, at low priority."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C prints no traceback
    with suppress(OSError):  # the priority may already be lower
        os.setpriority(os.PRIO_PROCESS, 0, _NICENESS)
    with suppress(OSError):  # Linux then kills this process first when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    config = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, args=[config.temp_directory], daemon=True).start()

    from explorank.service.engine.service import Service
    from explorank.service.log_format import JsonFormatter
    from explorank.service.settings import Settings
    from explorank.service.trainer.run import execute_run

    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    service = Service(Settings(config.store))
    with closing(service.store):
        execute_run(service, config.run_number, config.temp_directory, config.scheduler)


def _exit_with_parent(temp_directory: Path) -> None:
    """Wait for the end of the standard input, which means that the parent process was killed."""
    os.read(0, 1)
    shutil.rmtree(temp_directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
