"""Runs the app under gunicorn with gevent workers, so that a slow client occupies a socket, not a worker.

Call `gevent.monkey.patch_all()` before importing this module.
"""

import gc
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gevent
import gunicorn.arbiter
import msgspec
import scipy.linalg
import scipy.spatial  # noqa: F401  # before the fork and `threadpool_limits`; `models` loads both lazily
from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.http.errors import ParseException
from gunicorn.workers.ggevent import GeventWorker
from threadpoolctl import threadpool_limits

from explorank.models.errors import InputError
from explorank.service.engine.maintenance import run_maintenance_loop
from explorank.service.engine.service import Service
from explorank.service.engine.shared_memory import create_memory_file, open_memory
from explorank.service.errors import MalformedRequestError, UnavailableError
from explorank.service.jobs.process import JobProcess
from explorank.service.log_format import JsonFormatter
from explorank.service.settings import Settings
from explorank.service.stores import load_missing_markers, validate_store_settings
from explorank.service.web.auth import Authorizer
from explorank.service.web.heap import maintain_heap, use_single_arena
from explorank.service.web.metrics_directory import DIRECTORY_VARIABLE, maintain_metrics_directory
from explorank.service.web.problems import PROBLEM_MEDIA_TYPE, build_problem
from explorank.service.web.resources import raise_open_file_limit
from explorank.service.web.responder import build_environ, send_response

type _AppFactory = Callable[[Service, Authorizer], Flask]

_MAX_IDLE_FRACTION = 0.9  # of a worker's connections; above it, the longest idle connection is closed
_DEFERRED_SIGNALS = (signal.SIGHUP, signal.SIGTERM)
_LOGGING_CONFIG = {
    "formatters": {"json": {"()": JsonFormatter}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"level": "INFO", "handlers": ["stderr"]},
    "loggers": {"gunicorn.error": {"propagate": True, "handlers": []}, "gunicorn.access": {"level": "ERROR"}},
}


class ErrorOnlyLogger(Logger):  # type: ignore[misc]
    """gunicorn's logger without its access log, because the app writes its own."""

    def access(self, *_: Any) -> None:
        """Do nothing."""


class Worker(GeventWorker):  # type: ignore[misc]
    """On SIGTERM, finishes the requests in progress and exits without waiting for idle connections."""

    def init_process(self) -> None:
        self._idle_timeouts: dict[Any, gevent.Timeout] = {}  # by the greenlet of each idle connection
        self._is_quitting = False
        super().init_process()

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGHUP, lambda *_: gevent.spawn(self.app.reload_keys))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _DEFERRED_SIGNALS)

    def run(self) -> None:
        """Accept connections. A replacement worker first loads the catalogue, while the others serve."""
        if 1 < self.cfg.workers < self.age:
            loader = gevent.spawn(self.app.load_shared_state)
            while self.alive and not loader.ready():
                self.notify()
                loader.join(1)
        super().run()
        self.app.flush_buffers()

    @contextmanager
    def timeout_ctx(self) -> Iterator[None]:
        max_idle_count = int(_MAX_IDLE_FRACTION * self.worker_connections)
        if len(self._idle_timeouts) >= max_idle_count:
            self._limit_idle_connections(max_idle_count)
        greenlet = gevent.getcurrent()
        with gevent.Timeout(self.cfg.keepalive if self.alive else 1, False) as self._idle_timeouts[greenlet]:
            try:
                yield
            finally:
                del self._idle_timeouts[greenlet]

    def handle_request(self, listener_name: Any, request: Any, client: socket.socket, address: Any) -> None:
        """Serve one parsed request, and raise `StopIteration` if the connection must then be closed."""
        fast_path = self.wsgi.wsgi_app
        if not (fast_path.has_route(request.method, request.path) and (environ := build_environ(request))):
            super().handle_request(listener_name, request, client, address)
            return
        closes = not self.alive or not self.cfg.keepalive or request.should_close()
        send_response(fast_path, environ, client, closes=closes)
        if closes:
            raise StopIteration

    def handle_exit(self, sig: int, frame: Any) -> None:
        super().handle_exit(sig, frame)
        gevent.spawn_later(1, self._limit_idle_connections, 0)  # a request may be in transit

    def handle_quit(self, sig: int, frame: Any) -> None:
        """Exit once. Ctrl-C sends SIGINT and then the master's SIGQUIT, which would raise during shutdown."""
        if not self._is_quitting:
            self._is_quitting = True
            gevent.spawn(sys.exit, 0)

    def handle_error(self, request: Any, client: Any, address: Any, error: BaseException) -> None:
        """Send problem details. gunicorn would log and echo the invalid line, which may contain a key."""
        problem = build_problem(
            MalformedRequestError(f"the request is not valid HTTP ({type(error).__name__})")
            if isinstance(error, ParseException)
            else RuntimeError().with_traceback(error.__traceback__)
        )
        body = msgspec.json.encode(problem)
        head = f"HTTP/1.1 {problem.status} {problem.title}\r\nConnection: close\r\n"
        head += f"Content-Type: {PROBLEM_MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\n\r\n"
        with suppress(OSError):
            client.sendall(head.encode() + body)

    def _limit_idle_connections(self, max_count: int) -> None:
        """Close the longest idle connections until `max_count` remain."""

        def expire_timeouts() -> None:
            while len(self._idle_timeouts) > max_count:
                greenlet, timeout = next(iter(self._idle_timeouts.items()))
                greenlet.throw(timeout)

        # In the hub, no connection can begin a request between its selection and its timeout.
        gevent.get_hub().loop.run_callback(expire_timeouts)


class Arbiter(gunicorn.arbiter.Arbiter):  # type: ignore[misc]
    """gunicorn's master process, which also supervises the background process."""

    def manage_workers(self) -> None:
        super().manage_workers()
        self.app.job_process.ensure_running()
        load_missing_markers(self.app.store_settings)  # for the workers that replace the current ones

    def stop(self, graceful: bool = True) -> None:
        super().stop(graceful)
        self.app.job_process.stop()

    def spawn_worker(self) -> Any:
        """Fork with signals blocked. A worker would lose those that arrive before it has its own handlers."""
        signal.pthread_sigmask(signal.SIG_BLOCK, _DEFERRED_SIGNALS)
        try:
            return super().spawn_worker()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _DEFERRED_SIGNALS)

    def handle_hup(self) -> None:
        """Reload the keys in each process. New workers would have to load the catalogue and fill caches."""
        if self.app.reload_keys():
            self.kill_workers(signal.SIGHUP)


class Server(BaseApplication):  # type: ignore[misc]
    """gunicorn, configured from `Settings`. Each worker creates its own app."""

    def __init__(self, settings: Settings, app_factory: _AppFactory, on_ready: Callable[[], None]) -> None:
        self._settings = settings
        self._app_factory = app_factory
        self._on_ready = on_ready
        self.store_settings = settings.store
        self._memory_descriptor = create_memory_file()
        self.job_process = JobProcess(settings, self._memory_descriptor)
        self._authorizer = Authorizer(settings)
        super().__init__()

    def run(self) -> None:
        Arbiter(self).run()

    def reload_keys(self) -> bool:
        """Read the key file again, and return whether it is valid."""
        try:
            self._authorizer.load_keys()
        except (InputError, OSError) as error:
            logging.getLogger("explorank").error("keeping the previous API keys: %s", error)
            return False
        return True

    def load_shared_state(self) -> None:
        """Load this worker's catalogue and models, if the store is available."""
        with suppress(UnavailableError):
            self._service.refresh_population()

    def flush_buffers(self) -> None:
        """Store this worker's last choices, exposures and activity, if the store is available."""
        with suppress(UnavailableError):
            self._service.choice_buffer.flush_choices()
            self._service.exposure_buffer.flush_exposures()
            self._service.activity_buffer.flush_activity(time.time())

    def load_config(self) -> None:
        options = {
            "bind": format_address(self._settings),
            "workers": self._settings.workers,
            "worker_class": Worker,
            "worker_connections": raise_open_file_limit(),
            "keepalive": self._settings.keep_alive,
            "graceful_timeout": 25,  # Kubernetes sends SIGKILL after 30 s
            "limit_request_line": 8190,
            "control_socket_disable": True,
            "logger_class": ErrorOnlyLogger,
            "logconfig_dict": _LOGGING_CONFIG,
            "when_ready": lambda arbiter: self._on_ready(),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Flask:
        threadpool_limits(1)
        use_single_arena()
        gevent.get_hub().threadpool.maxsize = 16  # more than the memory budgets admit at a time
        sys.setswitchinterval(0.0005)  # bounds how long a thread can hold the GIL while a request waits
        self._service = Service(self._settings, open_memory(self._memory_descriptor))
        app = self._app_factory(self._service, self._authorizer)
        gevent.spawn(run_maintenance_loop, self._service)
        gevent.spawn(maintain_metrics_directory)
        gevent.spawn(maintain_heap)
        gc.freeze()
        return app


def format_address(settings: Settings) -> str:
    """Return `host:port`, with an IPv6 host in brackets."""
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{host}:{settings.port}"


def validate_settings(settings: Settings) -> None:
    """Raise the errors that would otherwise stop every worker. Redis need not be reachable yet."""
    Authorizer(settings)
    validate_store_settings(settings.store)
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise InputError(
            f"cannot listen on {format_address(settings)}: {cause}; choose another --host or --port"
        ) from None


@contextmanager
def create_temporary_directory() -> Iterator[str]:
    """Like `TemporaryDirectory`, but only the parent deletes it: forked workers also exit this block."""
    parent_process_id = os.getpid()
    directory = tempfile.mkdtemp(prefix="explorank-")
    try:
        yield directory
    finally:
        if os.getpid() == parent_process_id:
            shutil.rmtree(directory, ignore_errors=True)


def run_server(settings: Settings, on_ready: Callable[[], None] = lambda: None) -> None:
    """Serve until a signal stops the server."""
    with create_temporary_directory() as os.environ[DIRECTORY_VARIABLE]:
        # prometheus-client reads the variable on import. Importing before the fork lets workers share memory.
        from explorank.service.web.app import create_app

        Server(settings, create_app, on_ready).run()
