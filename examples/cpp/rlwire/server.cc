// The gRPC server: its description, its token, its limits and the order of a session's requests.
#include <grpcpp/grpcpp.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <random>

#include "agent_session.h"
#include "environment_session.h"
#include "rlwire/v1/agent.grpc.pb.h"
#include "rlwire/v1/environment.grpc.pb.h"

namespace rlwire::internal {
namespace {

constexpr int kMaxMessageBytes = 128 << 20;

// Returns an error unless the call has the token in RLWIRE_TOKEN, or that variable is empty.
grpc::Status CheckToken(const grpc::ServerContext& context) {
  const char* token = std::getenv("RLWIRE_TOKEN");
  if (!token || !*token) return grpc::Status::OK;
  const std::string expected = std::string("Bearer ") + token;
  const auto header = context.client_metadata().find("authorization");
  if (header != context.client_metadata().end() && header->second.size() == expected.size()) {
    int difference = 0;  // The time must not depend on the position of the first difference.
    for (size_t i = 0; i < expected.size(); ++i)
      difference |= header->second.data()[i] ^ expected[i];
    if (!difference) return grpc::Status::OK;
  }
  return {grpc::UNAUTHENTICATED, "it needs the token in its RLWIRE_TOKEN."};
}

grpc::Status CheckCount(const char* label, int count, int limit) {
  if (count >= 1 && count <= limit) return grpc::Status::OK;
  return {grpc::RESOURCE_EXHAUSTED,
          Concatenate("it holds 1 to ", limit, " ", label, ", not ", count, ".")};
}

v1::Description CreateDescription(const Program& program) {
  const Settings& settings = program.settings;
  std::random_device random;
  v1::Description description;
  description.set_name(settings.name);
  description.set_version(settings.version);
  description.set_instance_id(Concatenate(random(), "-", random()));
  description.set_max_lanes(settings.max_lanes);
  description.set_max_sessions(settings.max_sessions);
  description.set_repeatable(settings.repeatable);
  description.set_isolated(settings.isolated);
  if (program.has_message) description.add_features(v1::FEATURE_MESSAGE);
  if (program.has_values) description.add_features(v1::FEATURE_VALUES);
  if (program.has_learning) description.add_features(v1::FEATURE_LEARNING);
  if (program.has_state) description.add_features(v1::FEATURE_STATE);
  if (program.has_frame) description.add_features(v1::FEATURE_FRAME);
  return description;
}

// Implements the generated service `Base`. gRPC gives each stream a thread.
template <class Base, class RoleSession, class DescribeRequest, class DescribeResponse,
          class Request, class Response>
class Service final : public Base {
 public:
  explicit Service(const Program& program)
      : program_(program), description_(CreateDescription(program)) {}

 private:
  using Stream = grpc::ServerReaderWriter<Response, Request>;

  grpc::Status Describe(grpc::ServerContext* context, const DescribeRequest*,
                        DescribeResponse* response) override {
    *response->mutable_description() = description_;
    return CheckToken(*context);
  }

  grpc::Status Session(grpc::ServerContext* context, Stream* stream) override {
    grpc::Status status = CheckToken(*context);
    if (!status.ok()) return status;
    status = CheckCount("sessions", ++session_count_, program_.settings.max_sessions);
    if (status.ok()) status = HandleRequests(*stream);
    --session_count_;
    return status;
  }

  grpc::Status HandleRequests(Stream& stream) try {
    std::unique_ptr<RoleSession> session;
    for (Request request; stream.Read(&request);) {
      if (request.has_open() == bool(session)) {
        ThrowInvalidArgument("open must come first, and only once.");
      }
      Response response;
      if (session) {
        session->HandleRequest(request, response);
      } else {
        const int max_lanes = program_.settings.max_lanes;
        const auto status =
            CheckCount("lanes in a session", request.open().seeds_size(), max_lanes);
        if (!status.ok()) return status;
        session = std::make_unique<RoleSession>(program_, request.open(), *response.mutable_open());
      }
      stream.Write(response);
    }
    return grpc::Status::OK;
  } catch (const InvalidArgument& error) {
    return {grpc::INVALID_ARGUMENT, error.what()};
  } catch (const Unimplemented& error) {
    return {grpc::UNIMPLEMENTED, error.what()};
  } catch (const std::exception& error) {
    return {grpc::INTERNAL, error.what()};
  }

  const Program& program_;
  const v1::Description description_;
  std::atomic<int> session_count_ = 0;
};

using AgentService = Service<v1::AgentService::Service, AgentSession,
                             v1::AgentServiceDescribeRequest, v1::AgentServiceDescribeResponse,
                             v1::AgentServiceSessionRequest, v1::AgentServiceSessionResponse>;
using EnvironmentService =
    Service<v1::EnvironmentService::Service, EnvironmentSession,
            v1::EnvironmentServiceDescribeRequest, v1::EnvironmentServiceDescribeResponse,
            v1::EnvironmentServiceSessionRequest, v1::EnvironmentServiceSessionResponse>;

}  // namespace

int RunServer(const Program& program, int argc, char** argv) {
  std::unique_ptr<grpc::Service> service;
  if (program.create_agent) {
    service = std::make_unique<AgentService>(program);
  } else {
    service = std::make_unique<EnvironmentService>(program);
  }
  const std::string address = argc > 1 ? argv[1] : "127.0.0.1:0";
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)  // Never share a port.
                          .SetMaxReceiveMessageSize(kMaxMessageBytes)
                          .AddListeningPort(address, grpc::InsecureServerCredentials(), &port)
                          .RegisterService(service.get())
                          .BuildAndStart();
  if (!server) {
    std::cerr << "error: cannot listen on " << address << ".\n";
    return 1;
  }
  std::cout << "listening on " << address.substr(0, address.rfind(':')) << ":" << port << std::endl;
  server->Wait();
  return 0;
}

}  // namespace rlwire::internal
