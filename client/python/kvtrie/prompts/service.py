"""Answers the callers of `kvtrie lookup`, each with its own credentials. The service has none."""

import asyncio
import hashlib
import os
import re
import threading
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from kvtrie.prompts.query import Query
from kvtrie.prompts.servers import Model, UnknownModelError, answer_of, look_up
from kvtrie.prompts.socket_owner import Endpoint, is_own_user
from kvtrie.prompts.tokenizers import Tokenizers
from kvtrie.vllm.onlooker import ClusterError
from kvtrie.vllm.settings import ConnectorSettings

MOST_BODY_BYTES = 32 << 20
MOST_CALLS = 256  # That are under way or wait for a thread.

_THREADS = 16
_MOST_MODELS = 64  # Each is one caller's, and has connections of its own.
_MOST_TOKENS = 1024  # That the nodes have accepted.
_STATUSES = {"unauthenticated": HTTPStatus.UNAUTHORIZED, "denied": HTTPStatus.FORBIDDEN}


class RefusalError(Exception):
    def __init__(self, status: HTTPStatus, message: object) -> None:
        super().__init__(str(message))
        self.status = status


def _refusal_of(error: ClusterError) -> RefusalError:
    return RefusalError(_STATUSES.get(error.reason, HTTPStatus.SERVICE_UNAVAILABLE), error)


class _CallersModel(Model):
    """A client reads its token from a file, and this one lies in memory alone."""

    def __init__(self, cluster: ConnectorSettings, name: str, token: str) -> None:
        self._file = os.fdopen(os.memfd_create("token"), "wb", buffering=0)
        self._file.write(token.encode())
        super().__init__(replace(cluster, token_file=f"/proc/self/fd/{self._file.fileno()}" if token else ""), name)


class Service:
    def __init__(self, cluster: ConnectorSettings, tokenizers: Tokenizers, allows_anonymous: bool) -> None:
        # Empty, and not None, which would take them from the environment.
        self._cluster, self._tokenizers = replace(cluster, tls_cert="", tls_key="", token_file=""), tokenizers
        Model(self._cluster, "")  # A bad address or --tls-ca fails now, and not at each call.
        self.is_for_own_user = not (cluster.tls_ca or allows_anonymous)
        self._models: OrderedDict[tuple[bytes, str], Model] = OrderedDict()
        self._known: deque[bytes] = deque(maxlen=_MOST_TOKENS)
        self._checks = asyncio.Semaphore(MOST_CALLS)
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(_THREADS, "kvtrie-lookup-service")

    async def admit(self, authorization: str, peer: Endpoint, own: Endpoint) -> str:
        """Before a body is parsed. Returns the token, which the nodes judge at each lookup. Raises RefusalError."""
        if self.is_for_own_user and not is_own_user(peer, own):
            message = "without TLS, only the user that runs the service may call it, unless it has --allow-anonymous"
            raise RefusalError(HTTPStatus.UNAUTHORIZED, message)
        if not self._cluster.tls_ca:
            return ""
        if not (bearer := re.fullmatch(r"(?i:bearer) +([!-~]{16,4096})", authorization, re.ASCII)):
            raise RefusalError(HTTPStatus.UNAUTHORIZED, "authorization must be Bearer and a token of the cluster")
        if (digest := hashlib.sha256(bearer[1].encode()).digest()) not in self._known:
            await self._check(bearer[1])
            self._known.append(digest)
        return bearer[1]

    async def _check(self, token: str) -> None:
        """On threads of its own, so that strangers hold up no caller that is known."""
        if self._checks.locked():
            raise RefusalError(HTTPStatus.TOO_MANY_REQUESTS, f"{MOST_CALLS} new tokens are being checked")
        async with self._checks:
            try:
                await asyncio.to_thread(lambda: _CallersModel(self._cluster, "", token).servers())
            except UnknownModelError:
                pass
            except ClusterError as error:
                raise _refusal_of(error) from None

    async def look_up(self, token: str, body: object) -> dict[str, Any]:
        """Raises RefusalError."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._look_up, token, body)
        except UnknownModelError as error:
            raise RefusalError(HTTPStatus.NOT_FOUND, error) from None
        except ClusterError as error:
            raise _refusal_of(error) from None
        except (ValueError, RecursionError) as error:
            raise RefusalError(HTTPStatus.BAD_REQUEST, error) from None
        except (OSError, ImportError) as error:
            raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, error) from None

    def _look_up(self, token: str, body: object) -> dict[str, Any]:
        query = Query.of(body)
        key = hashlib.sha256(token.encode()).digest(), query.model
        model = self._models.get(key) or _CallersModel(self._cluster, query.model, token)
        all_servers = model.servers()
        with self._lock:  # Only now, so that no stranger pushes a caller out.
            self._models[key] = self._models.pop(key, model)
            oldest = self._models.popitem(last=False) if len(self._models) > _MOST_MODELS else None
        del oldest  # Closing its clients may wait.
        return answer_of(look_up(all_servers, query, self._tokenizers.tokens(query, model.names, model.frontend)))
