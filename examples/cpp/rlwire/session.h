// What the sessions of agents and environments share: options, lanes, messages and snapshots.
#pragma once

#include <deque>

#include "codec.h"
#include "rlwire/v1/server.pb.h"

namespace rlwire::internal {

using OptionTexts = google::protobuf::Map<std::string, std::string>;

// Ends the session with UNIMPLEMENTED.
struct Unimplemented : std::runtime_error {
  Unimplemented() : std::runtime_error("it does not implement this request.") {}
};

// Calls `load`, and reports its exception as invalid bytes of the kind `label`.
inline void LoadBytes(const char* label, const std::function<void()>& load) try {
  load();
} catch (const std::exception& error) {
  ThrowInvalidArgument("the ", label, " is invalid: ", error.what());
}

// Reading an option declares it, and records its effective value.
class SessionOptions : public Options {
 public:
  explicit SessionOptions(const OptionTexts& requested) : requested_(requested) {}

  double GetNumber(const std::string& name, double default_value, double min, double max) override {
    const std::string text = GetText(name, Concatenate(default_value));
    if (!requested_.count(name)) return default_value;
    std::istringstream reader(text);
    double value;
    if (!(reader >> value && reader.eof() && value >= min && value <= max)) {
      ThrowInvalidArgument(name, " must be from ", min, " to ", max, ", not ", text, ".");
    }
    return value;
  }

  int GetInteger(const std::string& name, int default_value, int min, int max) override {
    const double value = GetNumber(name, default_value, min, max);
    if (value != std::floor(value)) {
      ThrowInvalidArgument(name, " must be an integer, not ", value, ".");
    }
    return static_cast<int>(value);
  }

  bool GetBoolean(const std::string& name, bool default_value) override {
    const std::string text = GetText(name, default_value ? "true" : "false");
    if (text != "true" && text != "false") {
      ThrowInvalidArgument(name, " must be true or false, not ", text, ".");
    }
    return text == "true";
  }

  std::string GetText(const std::string& name, const std::string& default_value) override {
    return effective_[name] = requested_.count(name) ? requested_.at(name) : default_value;
  }

  // Throws if the client set an option that the constructor has not read.
  void ReportEffective(OptionTexts& output) const {
    std::string names;
    for (const auto& [name, text] : effective_) {
      names += (names.empty() ? "" : ", ") + name;
      output[name] = text;
    }
    for (const auto& [name, text] : requested_) {
      if (effective_.count(name)) continue;
      ThrowInvalidArgument("it has no option ", name, ". ",
                           names.empty() ? "It takes none." : "Choose from " + names + ".");
    }
  }

 private:
  OptionTexts requested_;
  std::map<std::string, std::string> effective_;
};

struct MetricTotal {
  double sum = 0;
  double count = 0;
};

// Holds one instance of the user's class in each lane.
template <class Instance>
class Session {
 protected:
  struct Lane {
    Random random;
    Random inactive_random;            // An agent's generator for evaluation, or for training.
    std::vector<MetricTotal> metrics;  // An agent's, in the order of their declaration.
    bool is_in_episode = false;
    std::unique_ptr<Instance> instance;  // Last, because its destructor may use the others.
  };

  Session(const Program& program, const OptionTexts& options)
      : program_(program), options_(options), has_snapshots_(program.has_snapshots) {}

  // Appends a lane, and returns the context in which to construct its instance.
  Context AddLane(uint64_t seed) {
    Lane& lane = lanes_.emplace_back();
    lane.random = CreateRandom(seed);
    lane.inactive_random = CreateRandom(~seed);
    return {options_, lane.random, seed, shared_};
  }

  // Mixing the seed keeps the streams of related seeds apart.
  static Random CreateRandom(uint64_t seed) { return {Random{seed}()}; }

  Lane& GetLane(int64_t index) {
    const int64_t lane_count = lanes_.size();
    if (index < 0 || index >= lane_count) {
      ThrowInvalidArgument("this session has lanes 0 to ", lane_count - 1, ", not ", index, ".");
    }
    return lanes_[index];
  }

  // Returns the lane numbers in an int32 array, after validating them.
  std::vector<int32_t> DecodeLanes(const std::string& bytes) {
    const auto indices = DecodeArray<int32_t>(bytes, bytes.size() / sizeof(int32_t));
    for (int32_t index : indices) GetLane(index);
    return indices;
  }

  static void RequireEpisode(const Lane& lane) {
    if (!lane.is_in_episode) ThrowInvalidArgument("a lane must start an episode before a step.");
  }

  v1::SnapshotSupport GetSnapshotSupport() const {
    return has_snapshots_ ? v1::SNAPSHOT_SUPPORT_BETWEEN_EPISODES
                          : v1::SNAPSHOT_SUPPORT_UNSPECIFIED;
  }

  // Handles a request that both roles have, and throws for any other.
  template <class Request, class Response>
  void HandleCommonRequest(const Request& request, Response& response) {
    if (request.has_message() && program_.has_message) {
      Instance& instance = *GetLane(request.message().lane()).instance;
      response.mutable_message()->set_text(instance.Message(request.message().text()));
    } else if (request.has_snapshot() && has_snapshots_) {
      response.mutable_snapshot()->set_snapshot(TakeSnapshot(GetLane(request.snapshot().lane())));
    } else if (request.has_restore() && has_snapshots_) {
      Lane& lane = GetLane(request.restore().lane());
      LoadBytes("snapshot", [&] { Restore(lane, request.restore().snapshot()); });
      response.mutable_restore();
    } else {
      throw Unimplemented();
    }
  }

  const Program& program_;
  SessionOptions options_;
  bool has_snapshots_;
  std::shared_ptr<void> shared_;
  Task task_;
  std::deque<Lane> lanes_;  // Instances refer to their lanes, which a vector would move.

 private:
  static constexpr uint64_t kSnapshotFormat = 0x01'65'72'69'77'6c'72;  // "rlwire", and version 1.

  // A snapshot holds the format, both generators, the metrics, and then the user's bytes.
  static std::string TakeSnapshot(Lane& lane) {
    const std::vector header{kSnapshotFormat, lane.random.state, lane.inactive_random.state};
    return EncodeArray(header) + EncodeArray(lane.metrics) + lane.instance->GetSnapshot();
  }

  static void Restore(Lane& lane, const std::string& snapshot) {
    const size_t header_size = 3 * sizeof(uint64_t);
    const size_t metrics_size = lane.metrics.size() * sizeof(MetricTotal);
    const auto header = DecodeArray<uint64_t>(snapshot.substr(0, header_size), 3);
    if (header[0] != kSnapshotFormat) ThrowInvalidArgument("it has an unknown format.");
    lane.metrics =
        DecodeArray<MetricTotal>(snapshot.substr(header_size, metrics_size), lane.metrics.size());
    lane.instance->SetSnapshot(snapshot.substr(header_size + metrics_size));
    lane.random.state = header[1];
    lane.inactive_random.state = header[2];
    lane.is_in_episode = false;
  }
};

}  // namespace rlwire::internal
