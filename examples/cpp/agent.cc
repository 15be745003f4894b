// Sarsa(λ) over a Fourier basis.
#include <algorithm>
#include <numeric>

#include "rlwire.h"

using rlwire::Allowed;
using rlwire::Value;
using Vector = std::vector<double>;

constexpr int kMaxWeights = 65536;

// cos(π c·x) for each vector c of integers from 0 to `order`, with x scaled to [0, 1].
struct FourierBasis {
  FourierBasis(const rlwire::Space& box, int order) : low(box.low), coefficients(1) {
    for (size_t i = 0; i < low.size(); ++i) {
      width.push_back(box.high[i] - low[i]);
      if (!(width[i] > 0 && width[i] < 1e30)) {
        throw rlwire::InvalidArgument("it needs bounded observations.");
      }
      std::vector<Vector> extended;
      for (int c = 0; c <= order; ++c) {
        for (const Vector& prefix : coefficients) extended.emplace_back(prefix).push_back(c);
      }
      coefficients = extended;
    }
    for (const Vector& c : coefficients) {  // Higher frequencies get smaller step sizes.
      const double norm = std::sqrt(std::inner_product(c.begin(), c.end(), c.begin(), 0.0));
      step_scales.push_back(1 / std::max(norm, 1.0));
    }
  }

  Vector ComputeFeatures(const Vector& observation) const {
    Vector angles(low.size());
    Vector features;
    for (size_t i = 0; i < low.size(); ++i) angles[i] = M_PI * (observation[i] - low[i]) / width[i];
    features.reserve(coefficients.size());
    for (const Vector& c : coefficients) {
      features.push_back(std::cos(std::inner_product(c.begin(), c.end(), angles.begin(), 0.0)));
    }
    return features;
  }

  Vector low;
  Vector width;
  Vector step_scales;
  std::vector<Vector> coefficients;
};

// One run. Sutton & Barto (2018), section 12.7, with accumulating traces.
class Sarsa : public rlwire::Agent {
 public:
  explicit Sarsa(const rlwire::AgentContext& context)
      : alpha_(context.options.GetNumber("alpha", 0.002, 0, 1)),
        lambda_(context.options.GetNumber("lambda", 0.9, 0, 1)),
        gamma_(context.options.GetNumber("gamma", context.task.discount, 0, 1)),
        epsilon_(context.options.GetNumber("epsilon", 0, 0, 1)),
        random_(context.random),
        basis_(context.GetShared([&] { return CreateBasis(context); })),
        weights_(context.task.actions.count, Vector(basis_.step_scales.size())),
        trace_(weights_) {}

  Value Start(const Value& observation, const Allowed& allowed) override {
    for (Vector& row : trace_) std::fill(row.begin(), row.end(), 0.0);
    features_ = basis_.ComputeFeatures(observation.numbers);
    last_action_ = SelectAction(allowed);
    return AddToTrace();
  }

  Value Step(double reward, const Value& observation, const Allowed& allowed) override {
    const double last_value = ComputeValue(last_action_);
    features_ = basis_.ComputeFeatures(observation.numbers);
    last_action_ = SelectAction(allowed);
    Update(reward + gamma_ * ComputeValue(last_action_) - last_value);
    return AddToTrace();
  }

  void End(double reward) override { Update(reward - ComputeValue(last_action_)); }

  void SetLearning(bool learning) override { is_learning_ = learning; }

 private:
  static FourierBasis CreateBasis(const rlwire::AgentContext& context) {
    const rlwire::Task& task = context.task;
    const int order = context.options.GetInteger("order", 3, 1, 100);
    const double count = task.actions.count * std::pow(order + 1, task.observations.low.size());
    if (count > kMaxWeights) {
      throw rlwire::InvalidArgument("order " + std::to_string(order) + " needs too many weights " +
                                    "on this task: the limit is " + std::to_string(kMaxWeights) +
                                    ".");
    }
    return FourierBasis(task.observations, order);
  }

  double ComputeValue(int action) const {
    return std::inner_product(features_.begin(), features_.end(), weights_[action].begin(), 0.0);
  }

  // Selects an ε-greedy action, breaking ties at random.
  int SelectAction(const Allowed& allowed) {
    if (is_learning_ && random_.Uniform() < epsilon_) return random_.Choose(allowed);
    double best_value = -INFINITY;
    int best_action = allowed[0];
    int tie_count = 0;
    for (int action : allowed) {
      const double value = ComputeValue(action);
      if (value > best_value) {
        best_value = value;
        tie_count = 0;
      }
      if (value == best_value && random_.Integer(++tie_count) == 0) best_action = action;
    }
    return best_action;
  }

  void Update(double td_error) {
    if (!is_learning_) return;
    if (!std::isfinite(td_error)) throw rlwire::Diverged();
    for (size_t a = 0; a < weights_.size(); ++a) {
      for (size_t k = 0; k < features_.size(); ++k) {
        weights_[a][k] += alpha_ * td_error * basis_.step_scales[k] * trace_[a][k];
        trace_[a][k] *= gamma_ * lambda_;
      }
    }
  }

  // Adds the features to the trace of the latest action, and returns that action.
  int AddToTrace() {
    for (size_t k = 0; k < features_.size(); ++k) trace_[last_action_][k] += features_[k];
    return last_action_;
  }

  double alpha_;
  double lambda_;
  double gamma_;
  double epsilon_;
  rlwire::Random& random_;
  const FourierBasis& basis_;
  std::vector<Vector> weights_;  // A row for each action.
  std::vector<Vector> trace_;
  Vector features_;
  int last_action_ = 0;
  bool is_learning_ = true;
};

int main(int argc, char** argv) {
  using rlwire::Space;
  return rlwire::Serve<Sarsa>(argc, argv, {"cpp-sarsa", "2", Space::kBox, Space::kDiscrete});
}
