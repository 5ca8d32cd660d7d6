"""The real handlers on real gRPC, inside the test's process."""

from contextlib import contextmanager

import grpc

from rlfleet.wire.transport import Credentials, create_server

CREDENTIALS = Credentials("token-of-the-test")


@contextmanager
def serving(add_to_server, servicer, max_message_bytes):
    """Yields the address."""
    server, port = create_server("127.0.0.1", 0, CREDENTIALS, max_message_bytes=max_message_bytes)
    add_to_server(servicer, server)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def rejection(call, *arguments):
    """The code and the words with which a call fails."""
    try:
        call(*arguments, timeout=60, metadata=CREDENTIALS.metadata)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call was accepted")
