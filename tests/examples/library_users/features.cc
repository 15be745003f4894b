// The C++ version of features.ts.
#include <cstdlib>

#include "rlwire.h"
using namespace rlwire;

template <class Base>
struct Counter : Base {
  std::string Message(const std::string& text) override { return text + " " + GetSnapshot(); }
  std::string GetSnapshot() override { return std::to_string(count); }
  void SetSnapshot(const std::string& snapshot) override { count = std::stoi(snapshot); }
  int count = 0;
};

struct EchoAgent : Counter<Agent> {
  explicit EchoAgent(const AgentContext& context)
      : random(context.random), log_reward(context.CreateMetric("seen")) {
    const Space::Kind kind = context.task.actions.kind;
    if (kind != Space::kDiscrete && kind != Space::kDict) throw InvalidArgument("no.");
  }
  Value Start(const Value& observation, const Allowed& allowed) override {
    return allowed.empty() ? observation : Value(random.Choose(allowed));
  }
  Value Step(double reward, const Value& observation, const Allowed& allowed) override {
    count += is_learning;
    log_reward(reward);
    return Start(observation, allowed);
  }
  void End(double) override {}
  void SetLearning(bool learning) override { is_learning = learning; }
  std::string GetState() override { return GetSnapshot(); }
  void SetState(const std::string& state) override { SetSnapshot(state); }
  std::vector<double> GetValues(const Value&) override { return {1.0 * count + random.Integer(1)}; }

  Random& random;
  std::function<void(double)> log_reward;
  bool is_learning = true;
};

struct EchoEnvironment : Counter<Environment> {
  explicit EchoEnvironment(const Context& context)
      : random(context.random), is_echo(context.options.GetBoolean("echo", false)) {
    const Space composite = Dict({{"a", Box({-1}, {1}, {2}, DataType::kFloat32)},
                                  {"b", Tuple({Text(5, "xyé"), Discrete(3)})},
                                  {"c", MultiDiscrete({2, 5})},
                                  {"d", MultiBinary(2)},
                                  {"e", Box({-9}, {9}, {1}, DataType::kInt64)}});
    task.observations = task.actions = is_echo ? composite : Discrete(4);
    task.discount = 0.5;
    if (!is_echo) allowed = {1, 3};
  }
  Timestep Reset() override {
    Value zeros = std::vector<double>(is_echo ? 8 : 1);
    zeros.texts.resize(is_echo);
    return {zeros, 0, false, false, allowed};
  }
  Timestep Step(const Value& action) override {
    if (!is_echo && action.index() == 0) throw std::runtime_error("action 0 is masked");
    ++count;
    return {action, random.Uniform(), false, count % 3 == 0, allowed, {{"count", count}}};
  }
  Frame Render() override { return {1, 1, {1, 2, 3}}; }

  Random& random;
  bool is_echo;
  Allowed allowed;
};

int main(int argc, char** argv) {
  const bool is_agent = std::getenv("ROLE") == std::string("agent");
  return (is_agent ? Serve<EchoAgent> : Serve<EchoEnvironment>)(argc, argv, {"echo"});
}
