// A minimal agent: tabular Q-learning, with action masks.
#include "rlwire.h"
using namespace rlwire;

struct QLearning : Agent {
  explicit QLearning(const AgentContext& context)
      : task(context.task),
        random(context.random),
        alpha(context.options.GetNumber("alpha", 0.5, 0, 1)),
        epsilon(context.options.GetNumber("epsilon", 0.02, 0, 1)) {}

  Value Start(const Value& observation, const Allowed& allowed) override {
    const Allowed best_actions = FindBest(table[observation.numbers], allowed);
    const int action = random.Choose(random.Uniform() < epsilon ? allowed : best_actions);
    last_value = &table[observation.numbers][action];
    return action;
  }

  Value Step(double reward, const Value& observation, const Allowed& allowed) override {
    auto& values = table[observation.numbers];
    End(reward + task.discount * values[FindBest(values, allowed)[0]]);
    return Start(observation, allowed);
  }

  void End(double target) override { *last_value += alpha * (target - *last_value); }

  static Allowed FindBest(std::map<int, double>& values, const Allowed& allowed) {
    Allowed best;
    for (int action : allowed) {
      if (!best.empty() && values[action] > values[best[0]]) best.clear();
      if (best.empty() || values[action] == values[best[0]]) best.push_back(action);
    }
    return best;
  }

  const Task& task;
  Random& random;
  double alpha, epsilon, *last_value = nullptr;
  std::map<std::vector<double>, std::map<int, double>> table;  // By observation, then by action.
};

int main(int argc, char** argv) {
  return Serve<QLearning>(argc, argv, {"cpp-q-learning", "1", Space::kAny, Space::kDiscrete});
}
