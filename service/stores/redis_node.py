"""The connections to one Redis process."""

from collections.abc import Callable, Sequence
from typing import Any

from gevent.lock import BoundedSemaphore
from redis import ConnectionPool, exceptions
from redis.connection import Connection

from explorank.service.stores.redis_commands import Command, Script, build_command, require_success
from explorank.service.stores.redis_url import Address, build_node_options

MAX_CONNECTIONS = 64


class RedisNode:
    """One Redis process. Each has its own connection limit, so that a hung one cannot starve the others.

    Checking a connection out of a redis-py pool and back in takes about 0.1 ms of CPU, a fifth of a warm
    rank, and fails at the limit instead of waiting. Idle connections are therefore kept in a list.
    """

    def __init__(self, address: Address, options: dict[str, Any]) -> None:
        self.address = address
        self._pool = ConnectionPool(**build_node_options(options, address))
        self._timeout = options["socket_timeout"]
        self._semaphore = BoundedSemaphore(MAX_CONNECTIONS)
        self._idle_connections: list[Connection] = []

    def call_with_connection[T](self, operation: Callable[..., T], *arguments: Any) -> T:
        """Returns `operation(connection, *arguments)`. The connection connects on its first command."""
        if not self._semaphore.acquire(timeout=self._timeout):
            raise exceptions.TimeoutError("every connection is in use")
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = self._pool.connection_class(**self._pool.connection_kwargs)
        try:
            result = operation(connection, *arguments)
        except BaseException as error:
            connection.disconnect()  # it may have unread replies
            if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
                self.close()  # what broke one connection has probably broken the others
            raise
        else:
            self._idle_connections.append(connection)
            return result
        finally:
            self._semaphore.release()

    def execute_pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Returns the reply to each command. An error reply is returned, not raised."""
        return self.call_with_connection(send_pipeline, commands)

    def execute_command(self, name: str, *arguments: Any) -> Any:
        """Returns the reply to one command, or raises its error."""
        return require_success(self.execute_pipeline([build_command(name, *arguments)])[0])

    def close(self) -> None:
        """Closes the idle connections. The node stays usable."""
        connections = self._idle_connections
        self._idle_connections = []
        for connection in connections:
            connection.disconnect()


class NodeRegistry(dict[Address, RedisNode]):
    """The node at each address, created on first use."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._options = options

    def __missing__(self, address: Address) -> RedisNode:
        return self.setdefault(address, RedisNode(address, self._options))

    def close(self) -> None:
        """Closes the idle connections of every node."""
        for node in list(self.values()):
            node.close()


def send_pipeline(connection: Connection, commands: Sequence[Command]) -> list[Any]:
    """Returns each command's reply or error reply. Uploads missing scripts, so that a retry finds them."""
    connection.send_packed_command([b"".join(map(Command.encode_request, commands))], check_health=False)
    replies = []
    missing_scripts = []
    for command in commands:
        try:
            replies.append(connection.read_response())
        except exceptions.ResponseError as error:
            replies.append(error.with_traceback(None))
            if isinstance(error, exceptions.NoScriptError) and isinstance(command.operation, Script):
                missing_scripts.append(command.operation)
    if missing_scripts:
        uploads = [build_command("SCRIPT", "LOAD", script.source) for script in set(missing_scripts)]
        for reply in send_pipeline(connection, uploads):
            require_success(reply)
    return replies
