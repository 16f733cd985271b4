// Puts and fetches as gRPC streams.
#pragma once

#include "services/rpc/async_calls.h"
#include "services/rpc/data_plane.h"

namespace kvtrie {

using GrpcPutCall = AsyncCall<v1::PutRequest, grpc::ServerAsyncReader<v1::PutResponse, v1::PutRequest>>;
using GrpcFetchCall = AsyncCall<v1::FetchRequest, grpc::ServerAsyncWriter<v1::FetchResponse>>;

Task<> ServeGrpcPut(Authenticator& authenticator, DataPlane& data, std::shared_ptr<GrpcPutCall> call);
Task<> ServeGrpcFetch(Authenticator& authenticator, DataPlane& data, std::shared_ptr<GrpcFetchCall> call);

}  // namespace kvtrie
