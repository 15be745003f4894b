// One session of AgentService.
#pragma once

#include <numeric>
#include <utility>

#include "rlwire/v1/agent.pb.h"
#include "session.h"

namespace rlwire::internal {

class AgentSession : Session<Agent> {
 public:
  AgentSession(const Program& program, const v1::AgentOpenRequest& request,
               v1::AgentOpenResponse& response)
      : Session(program, request.options()) {
    task_ = DecodeTask(request.task());
    CheckKind("observations", task_.observations, program.settings.observations);
    CheckKind("actions", task_.actions, program.settings.actions);
    all_actions_.resize(task_.actions.count);
    std::iota(all_actions_.begin(), all_actions_.end(), 0);
    for (uint64_t seed : request.seeds()) {
      const Context context = AddLane(seed);
      Lane& lane = lanes_.back();
      const auto create_metric = [this, &lane](const std::string& name) {
        return CreateMetric(lane, name);
      };
      lane.instance = program.create_agent({context, task_, create_metric});
    }
    for (Lane& lane : lanes_) lane.metrics.resize(metric_names_.size());
    options_.ReportEffective(*response.mutable_options());
    response.set_snapshots(GetSnapshotSupport());
    response.set_logs(!metric_names_.empty());
    response.set_ignores_step_budget(true);
  }

  ~AgentSession() { lanes_.clear(); }  // An instance's destructor may log a metric.

  void HandleRequest(const v1::AgentServiceSessionRequest& request,
                     v1::AgentServiceSessionResponse& response) {
    if (request.has_step()) {
      Step(request.step(), *response.mutable_step());
    } else if (request.has_values() && program_.has_values) {
      response.mutable_values()->set_values(EncodeArray(GetValues(request.values())));
    } else if (request.has_set_learning() && program_.has_learning) {
      SetLearning(request.set_learning().learning());
      response.mutable_set_learning();
    } else if (request.has_get_state() && program_.has_state) {
      Agent& agent = *GetLane(request.get_state().lane()).instance;
      response.mutable_get_state()->set_state(agent.GetState());
    } else if (request.has_set_state() && program_.has_state) {
      Agent& agent = *GetLane(request.set_state().lane()).instance;
      LoadBytes("state", [&] { agent.SetState(request.set_state().state()); });
      response.mutable_set_state();
    } else if (request.has_take_metrics()) {
      TakeMetrics(request.take_metrics(), *response.mutable_take_metrics());
    } else {
      HandleCommonRequest(request, response);
    }
  }

 private:
  static void CheckKind(const char* role, const Space& space, Space::Kind expected) {
    static const char* const kNames[] = {
        "", "box", "discrete", "multiDiscrete", "multiBinary", "text", "tuple", "dict"};
    if (expected != Space::kAny && space.kind != expected) {
      ThrowInvalidArgument("it needs ", kNames[expected], " ", role, ", not ", kNames[space.kind],
                           ".");
    }
  }

  void Step(const v1::AgentStepRequest& request, v1::AgentStepResponse& response) {
    const auto indices = DecodeLanes(request.lanes());
    const size_t count = indices.size();
    const auto kinds = DecodeArray<uint8_t>(request.kinds(), count);
    const auto rewards = DecodeArray<double>(request.rewards(), count);
    const auto observations = DecodeBatch(task_.observations, request.observations(), count);
    const size_t mask_size = request.masks().empty() ? 0 : all_actions_.size();
    const auto masks = DecodeArray<uint8_t>(request.masks(), count * mask_size);
    std::vector<Value> actions(count);
    for (size_t row = 0; row < count; ++row) {
      Lane& lane = lanes_[indices[row]];
      Allowed unmasked;
      for (size_t action = 0; action < mask_size; ++action) {
        if (masks[row * mask_size + action]) unmasked.push_back(action);
      }
      const Allowed& allowed = unmasked.empty() ? all_actions_ : unmasked;
      if (kinds[row] != v1::STEP_KIND_FIRST) RequireEpisode(lane);
      lane.is_in_episode = kinds[row] < v1::STEP_KIND_TERMINATED;
      try {
        if (kinds[row] == v1::STEP_KIND_FIRST) {
          actions[row] = lane.instance->Start(observations[row], allowed);
        } else if (kinds[row] == v1::STEP_KIND_TERMINATED) {
          lane.instance->End(rewards[row]);
        } else {
          actions[row] = lane.instance->Step(rewards[row], observations[row], allowed);
        }
      } catch (const Diverged&) {
        lane.is_in_episode = false;
        response.add_diverged_lanes(indices[row]);
      }
      if (!lane.is_in_episode) actions[row] = CreateZeros(task_.actions);
    }
    EncodeBatch(task_.actions, actions, "the action", *response.mutable_actions());
  }

  std::vector<double> GetValues(const v1::ValuesRequest& request) {
    Lane& lane = GetLane(request.lane());
    const Random random = lane.random;
    if (request.count() > request.ByteSizeLong()) {
      ThrowInvalidArgument("the request is too short for ", request.count(), " observations.");
    }
    std::vector<double> values;
    for (const Value& row :
         DecodeBatch(task_.observations, request.observations(), request.count())) {
      for (double value : lane.instance->GetValues(row)) values.push_back(value);
    }
    lane.random = random;
    return values;
  }

  void SetLearning(bool learning) {
    if (learning == is_learning_) return;
    is_learning_ = learning;
    for (Lane& lane : lanes_) {
      std::swap(lane.random, lane.inactive_random);  // Evaluation has its own random numbers.
      lane.instance->SetLearning(learning);
    }
  }

  std::function<void(double)> CreateMetric(Lane& lane, const std::string& name) {
    const size_t index = metric_names_.try_emplace(name, metric_names_.size()).first->second;
    lane.metrics.resize(metric_names_.size());
    return [this, &lane, index](double value) {
      if (!is_learning_) return;
      lane.metrics[index].sum += value;
      lane.metrics[index].count += 1;
    };
  }

  void TakeMetrics(const v1::TakeMetricsRequest& request, v1::TakeMetricsResponse& response) {
    const auto lane_indices = DecodeLanes(request.lanes());
    for (const auto& [name, index] : metric_names_) {
      std::vector<double> means;
      for (int32_t lane : lane_indices) {
        const MetricTotal total = std::exchange(lanes_[lane].metrics.at(index), {});
        means.push_back(total.count ? total.sum / total.count : NAN);
      }
      (*response.mutable_metrics())[name] = EncodeArray(means);
    }
  }

  Allowed all_actions_;
  std::map<std::string, size_t> metric_names_;  // With the index of each in `Lane::metrics`.
  bool is_learning_ = true;
};

}  // namespace rlwire::internal
