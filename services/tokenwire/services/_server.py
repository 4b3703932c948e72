"""Runs a service in this process until it is told to stop or fails to load."""

import logging
import socket
from concurrent.futures import Future
from typing import Any

import uvicorn
from fastapi import FastAPI

from tokenwire.core import InputError

log = logging.getLogger(__name__)


def serve(app: FastAPI, host: str, port: int) -> None:
    """Port 0 takes a free one. Raises what loading raised."""
    ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port.") from None
    # Connections inherit this. Without it a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)
    loading: Future[Any] = app.state.loader.future

    def loaded(_: object) -> None:
        if loading.exception():
            server.should_exit = True
        else:
            log.info("%s is ready", app.title)

    loading.add_done_callback(loaded)
    log.info("%s is listening on http://%s:%d", app.title, f"[{host}]" if ipv6 else host, listener.getsockname()[1])
    server.run([listener])
    if loading.done():
        loading.result()
