// One session of EnvironmentService.
#pragma once

#include "rlwire/v1/environment.pb.h"
#include "session.h"

namespace rlwire::internal {

class EnvironmentSession : Session<Environment> {
 public:
  EnvironmentSession(const Program& program, const v1::EnvironmentOpenRequest& request,
                     v1::EnvironmentOpenResponse& response)
      : Session(program, request.options()) {
    for (uint64_t seed : request.seeds()) {
      const Context context = AddLane(seed);
      lanes_.back().instance = program.create_environment(context);
    }
    options_.ReportEffective(*response.mutable_options());
    task_ = lanes_.front().instance->task;
    EncodeTask(task_, *response.mutable_task());
    // Between a stationary task's episodes, its only state is that of its generator.
    has_snapshots_ |= task_.stationary;
    response.set_snapshots(GetSnapshotSupport());
    response.set_can_reseed(true);
  }

  void HandleRequest(const v1::EnvironmentServiceSessionRequest& request,
                     v1::EnvironmentServiceSessionResponse& response) {
    if (request.has_step()) {
      Step(request.step(), *response.mutable_step());
    } else if (request.has_reseed()) {
      Lane& lane = GetLane(request.reseed().lane());
      lane.random = CreateRandom(request.reseed().seed());
      lane.is_in_episode = false;
      lane.instance->Reseed(request.reseed().seed());
      response.mutable_reseed();
    } else if (request.has_frame() && program_.has_frame) {
      const Frame frame = GetLane(request.frame().lane()).instance->Render();
      response.mutable_frame()->set_height(frame.height);
      response.mutable_frame()->set_width(frame.width);
      response.mutable_frame()->set_pixels(EncodeArray(frame.pixels));
    } else {
      HandleCommonRequest(request, response);
    }
  }

 private:
  void Step(const v1::EnvironmentStepRequest& request, v1::EnvironmentStepResponse& response) {
    const auto indices = DecodeLanes(request.lanes());
    const size_t count = indices.size();
    const auto resets = DecodeArray<uint8_t>(request.reset(), count);
    const auto actions = DecodeBatch(task_.actions, request.actions(), count, resets);
    std::vector<uint8_t> kinds(count, v1::STEP_KIND_FIRST);
    std::vector<double> rewards(count);
    std::vector<Value> observations(count);
    std::map<std::string, std::vector<double>> info_columns;
    for (size_t row = 0; row < count; ++row) {
      Lane& lane = lanes_[indices[row]];
      if (!resets[row]) RequireEpisode(lane);
      Timestep timestep = resets[row] ? lane.instance->Reset() : lane.instance->Step(actions[row]);
      if (!resets[row]) {
        kinds[row] = timestep.terminated  ? v1::STEP_KIND_TERMINATED
                     : timestep.truncated ? v1::STEP_KIND_TRUNCATED
                                          : v1::STEP_KIND_MID;
        rewards[row] = timestep.reward;
      }
      lane.is_in_episode = kinds[row] < v1::STEP_KIND_TERMINATED;
      observations[row] = std::move(timestep.observation);
      if (!timestep.allowed.empty())
        WriteMask(timestep.allowed, row, count, *response.mutable_masks());
      for (const auto& [name, value] : timestep.info) {
        info_columns.try_emplace(name, count, NAN).first->second[row] = value;
      }
    }
    response.set_kinds(EncodeArray(kinds));
    response.set_rewards(EncodeArray(rewards));
    EncodeBatch(task_.observations, observations, "the observation",
                *response.mutable_observations());
    for (const auto& [name, column] : info_columns) {
      (*response.mutable_info())[name] = EncodeArray(column);
    }
  }

  // Sets one of the `row_count` rows of `masks`. The others allow all actions until they are set.
  void WriteMask(const Allowed& allowed, size_t row, size_t row_count, std::string& masks) const {
    const int action_count = task_.actions.count;
    masks.resize(row_count * action_count, 1);
    masks.replace(row * action_count, action_count, action_count, 0);
    for (int action : allowed) {
      if (action < 0 || action >= action_count) {
        throw std::logic_error(
            Concatenate("allowed has ", action, ", expected a discrete action's index."));
      }
      masks[row * action_count + action] = 1;
    }
  }
};

}  // namespace rlwire::internal
