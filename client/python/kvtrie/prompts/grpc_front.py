"""`kvtrie lookup` by gRPC, as proto/kvtrie/v1/prompts.proto has it."""

from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf import descriptor_pool, message_factory

from kvtrie import _native
from kvtrie.prompts.query import parse_json
from kvtrie.prompts.service import MOST_BODY_BYTES, MOST_CALLS, RefusalError, Service
from kvtrie.prompts.socket_owner import Endpoint

_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


async def start(service: Service, listen: Endpoint, key_and_certificate: tuple[bytes, bytes] | None) -> tuple[Any, int]:
    """The server, and its port. `listen` has an IP address. Raises OSError."""
    file = descriptor_pool.DescriptorPool().AddSerializedFile(_native.prompts_proto())
    method = file.services_by_name["PromptService"].methods_by_name["LookupPrompt"]
    request_type, response_type = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    host, port = listen

    async def look_up(request: Any, context: Any) -> Any:
        try:
            peer_host, _, peer_port = unquote(context.peer()).partition(":")[2].rpartition(":")
            authorization = dict(context.invocation_metadata()).get("authorization", "")
            token = await service.admit(authorization, (peer_host.strip("[]"), int(peer_port)), (host, port))
            return response_type(**await service.look_up(token, _body_of(request)))
        except RefusalError as refusal:
            await context.abort(_CODES[refusal.status], ascii(str(refusal))[1:-1][:1000])

    handler = grpc.unary_unary_rpc_method_handler(look_up, request_type.FromString, response_type.SerializeToString)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(method.containing_service.full_name, {method.name: handler})],
        options=[("grpc.max_receive_message_length", MOST_BODY_BYTES), ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=MOST_CALLS,
    )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if key_and_certificate is None:
            port = server.add_insecure_port(address)
        else:
            port = server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
    except RuntimeError:
        raise OSError(f"cannot listen on {address}") from None
    await server.start()
    return server, port


def _body_of(request: Any) -> object:
    try:
        body = parse_json(request.request_json or "{}", "request_json")
    except ValueError as error:
        raise RefusalError(HTTPStatus.BAD_REQUEST, error) from None
    own = {"model": request.model, "tokens": list(request.tokens), "prompt": request.text}
    own["cache_salt"] = request.cache_salt
    return body | {name: value for name, value in own.items() if value} if isinstance(body, dict) else body
