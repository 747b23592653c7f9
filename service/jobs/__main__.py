"""The entry point of the background process, which `JobProcess` starts."""

import logging
import os
import signal

_NICENESS = 10


def main() -> None:
    """Run the scheduler at low priority."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports prints no traceback
    # gunicorn's listening socket is inheritable, and would keep the port in use after the server is killed.
    # Descriptor 3 is the shared memory, or else a copy of standard input.
    os.closerange(4, min(os.sysconf("SC_OPEN_MAX"), 4096))
    os.nice(_NICENESS)

    from gevent import monkey

    monkey.patch_all()

    import scipy.linalg  # noqa: F401  # `threadpool_limits` applies only to the loaded BLAS libraries
    from threadpoolctl import threadpool_limits

    from explorank.service.jobs.process import read_config
    from explorank.service.jobs.scheduler import run_scheduler
    from explorank.service.log_format import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    threadpool_limits(1)
    try:
        run_scheduler(read_config())
    except Exception:
        logging.getLogger("explorank").exception("the background process failed")
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
