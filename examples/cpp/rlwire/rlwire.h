// Serves an agent or an environment to rlwire. This header needs only the C++17 standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace rlwire {

// Throw it from a constructor to reject the task or an option.
struct InvalidArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throw it from an agent's Step or End to end the run as diverged.
struct Diverged : std::exception {};

// An observation or an action: the numbers and the texts of all parts of its space, depth first.
// A discrete choice is an index from 0.
struct Value {
  Value() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Value(Number number) : numbers{static_cast<double>(number)} {}
  Value(std::initializer_list<double> numbers) : numbers(numbers) {}
  Value(std::vector<double> numbers) : numbers(std::move(numbers)) {}

  int index() const { return static_cast<int>(numbers.at(0)); }  // For a Discrete space.

  std::vector<double> numbers;
  std::vector<std::string> texts;
};

// The numbers are those of task.proto.
enum class DataType {
  kFloat64 = 1,
  kFloat32,
  kFloat16,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kBool,
};

// A set of values. The functions that follow it create each kind.
struct Space {
  enum Kind { kAny, kBox, kDiscrete, kMultiDiscrete, kMultiBinary, kText, kTuple, kDict };

  Kind kind = kAny;
  std::string name;  // The key, if this is a part of a Dict.
  // The bounds of each number in a value, for every kind but Text, Tuple and Dict.
  std::vector<double> low, high;
  int count = 0;                            // Discrete: the number of choices.
  std::vector<int> shape;                   // Box.
  DataType data_type = DataType::kFloat64;  // Box.
  int min_length = 0, max_length = 0;       // Text.
  std::string characters;                   // Text.
  std::vector<Space> parts;                 // Tuple and Dict.
};

// Each bound has one number, or one for each element. The default shape is that of `low`.
Space Box(std::vector<double> low, std::vector<double> high, std::vector<int> shape = {},
          DataType data_type = DataType::kFloat64);
Space Discrete(int count);
Space MultiDiscrete(const std::vector<int>& counts);
Space MultiBinary(int size);
Space Text(int max_length, std::string characters, int min_length = 0);
Space Tuple(std::vector<Space> parts);
Space Dict(std::vector<std::pair<std::string, Space>> parts);

// The problem that an environment poses. task.proto describes each field.
struct Task {
  Space observations;
  Space actions;
  double discount = 1;
  double min_reward = -INFINITY;
  double max_reward = INFINITY;
  int64_t step_limit = 0;   // rlwire truncates episodes after this many steps. 0 means never.
  bool continuing = false;  // True if episodes never terminate.
  bool stationary = false;  // True if no state but that of `random` persists between episodes.
};

// The run's generator, SplitMix64. The library seeds it, and saves it in snapshots. The
// distributions of <random> accept it.
struct Random {
  using result_type = uint64_t;
  static constexpr uint64_t min() { return 0; }
  static constexpr uint64_t max() { return UINT64_MAX; }

  uint64_t operator()() {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  double Uniform(double low = 0, double high = 1) {
    return low + (high - low) * ((*this)() >> 11) * 0x1p-53;
  }
  int Integer(int count) { return static_cast<int>(Uniform() * count); }  // From 0 to count - 1.
  int Choose(const std::vector<int>& items) { return items.at(Integer(items.size())); }

  uint64_t state = 0;
};

// The options of -A or -E. The constructor must read each one, or it is rejected.
class Options {
 public:
  virtual ~Options() = default;
  virtual double GetNumber(const std::string& name, double default_value, double min = -INFINITY,
                           double max = INFINITY) = 0;
  virtual int GetInteger(const std::string& name, int default_value, int min = INT32_MIN,
                         int max = INT32_MAX) = 0;
  virtual bool GetBoolean(const std::string& name, bool default_value) = 0;
  virtual std::string GetText(const std::string& name, const std::string& default_value) = 0;
};

// The argument of a constructor, which is called once for each run. What it refers to lives as
// long as the instance.
struct Context {
  // Calls `create` once, and returns its result to all runs of the session.
  template <class Create>
  const auto& GetShared(Create create) const {
    using Shared = decltype(create());
    if (!shared) shared = std::make_shared<Shared>(create());
    return *static_cast<const Shared*>(shared.get());
  }

  Options& options;
  Random& random;
  uint64_t seed;  // For a library that has its own generator.
  std::shared_ptr<void>& shared;
};

struct AgentContext : Context {
  const Task& task;
  // Declares a metric, and returns a function that logs a value. The results get their means.
  std::function<std::function<void(double)>(const std::string& name)> CreateMetric;
};

// The optional methods of both roles. The library offers those that your class overrides in public.
class Component {
 public:
  virtual ~Component() = default;
  virtual std::string Message(const std::string& /*text*/) { return {}; }
  // These two let a run resume. They are called between episodes. Throw if `snapshot` is invalid.
  virtual std::string GetSnapshot() { return {}; }
  virtual void SetSnapshot(const std::string& /*snapshot*/) {}
};

// The discrete actions that may be chosen.
using Allowed = std::vector<int>;

// One run's learner.
class Agent : public Component {
 public:
  // Starts an episode, and returns its first action.
  virtual Value Start(const Value& observation, const Allowed& allowed) = 0;
  // Learns, and returns the next action. At a time limit, that action is ignored.
  virtual Value Step(double reward, const Value& observation, const Allowed& allowed) = 0;
  // Learns from a step that reached a terminal state.
  virtual void End(double reward) = 0;
  // For evaluation. While `learning` is false, act greedily and do not learn.
  virtual void SetLearning(bool /*learning*/) {}
  // These two serve --save-agents and --load. Throw if `state` is invalid.
  virtual std::string GetState() { return {}; }
  virtual void SetState(const std::string& /*state*/) {}
  // Returns the value of each action, or of the state.
  virtual std::vector<double> GetValues(const Value& /*observation*/) { return {}; }
};

// The result of Reset or Step.
struct Timestep {
  Value observation;
  double reward = 0;
  bool terminated = false;
  bool truncated = false;
  Allowed allowed = {};                     // Empty means all actions.
  std::map<std::string, double> info = {};  // The values in an episode's last step become metrics.
};

// An image with the red, green and blue bytes of each pixel, from the top row.
struct Frame {
  int height = 0, width = 0;
  std::vector<uint8_t> pixels;
};

// One run's simulator. Its constructor sets `task`.
class Environment : public Component {
 public:
  virtual Timestep Reset() = 0;
  virtual Timestep Step(const Value& action) = 0;
  virtual Frame Render() { return {}; }
  // Reseeds any generator other than the context's. It is called before an evaluation.
  virtual void Reseed(uint64_t /*seed*/) {}

  Task task;
};

struct Settings {
  std::string name;
  std::string version = "1";  // Change it whenever results would change.
  // An agent rejects a task with other kinds of spaces.
  Space::Kind observations = Space::kAny;
  Space::Kind actions = Space::kAny;
  bool repeatable = true;  // Set it to false unless the seed determines the run.
  bool isolated = false;   // Set it if steps are slow, so that each run gets its own session.
  int max_lanes = 1024;    // The runs in one session. For a rig, set both limits to 1.
  int max_sessions = 64;   // Each session has its own thread.
};

namespace internal {

// What the server needs to know about the user's class. It has one of the two factories.
struct Program {
  Settings settings;
  std::function<std::unique_ptr<Agent>(const AgentContext&)> create_agent = {};
  std::function<std::unique_ptr<Environment>(const Context&)> create_environment = {};
  bool has_message = false, has_snapshots = false, has_learning = false, has_state = false;
  bool has_values = false, has_frame = false;
};

int RunServer(const Program& program, int argc, char** argv);

// A pointer to a member has the type of the class that declares the member.
template <class Actual, class Inherited>
constexpr bool IsOverridden(Actual, Inherited) {
  return !std::is_same_v<Actual, Inherited>;
}

}  // namespace internal

// Serves T, which derives from Agent or Environment, and prints "listening on ADDRESS". The address
// is the program's first argument, or else a free port of 127.0.0.1. Returns only on failure.
template <class T>
int Serve(int argc, char** argv, Settings settings) {
  using internal::IsOverridden;
  internal::Program program{std::move(settings)};
  program.has_message = IsOverridden(&T::Message, &Component::Message);
  program.has_snapshots = IsOverridden(&T::GetSnapshot, &Component::GetSnapshot) &&
                          IsOverridden(&T::SetSnapshot, &Component::SetSnapshot);
  if constexpr (std::is_base_of_v<Agent, T>) {
    program.create_agent = [](const AgentContext& context) { return std::make_unique<T>(context); };
    program.has_learning = IsOverridden(&T::SetLearning, &Agent::SetLearning);
    program.has_state = IsOverridden(&T::GetState, &Agent::GetState) &&
                        IsOverridden(&T::SetState, &Agent::SetState);
    program.has_values = IsOverridden(&T::GetValues, &Agent::GetValues);
  } else {
    program.create_environment = [](const Context& context) {
      return std::make_unique<T>(context);
    };
    program.has_frame = IsOverridden(&T::Render, &Environment::Render);
  }
  return internal::RunServer(program, argc, argv);
}

}  // namespace rlwire
