// Cart-pole: keep a pole upright on a cart (Barto, Sutton & Anderson, 1983).
// Observation: position, velocity, angle and angular velocity. Actions: push left, push right.
// Reward: 1 a step. The episode ends when the pole leans 12 degrees or the cart leaves the track.
#include <array>

#include "rlwire.h"

using State = std::array<double, 4>;

constexpr double kGravity = 9.8;
constexpr double kPoleMass = 0.1;
constexpr double kTotalMass = 1.1;
constexpr double kHalfLength = 0.5;
constexpr double kSecondsPerStep = 0.02;
// Agents scale their inputs by these bounds. The two velocities may exceed them.
constexpr State kBounds = {2.4, 3.0, 12 * M_PI / 180, 3.5};

// One run. Replace it with your own simulator.
class CartPole : public rlwire::Environment {
 public:
  explicit CartPole(const rlwire::Context& context)
      : force_(context.options.GetNumber("force", 10, 0, 1000)), random_(context.random) {
    std::vector<double> low;
    for (double bound : kBounds) low.push_back(-bound);
    task.observations = rlwire::Box(low, {kBounds.begin(), kBounds.end()});
    task.actions = rlwire::Discrete(2);
    task.discount = 0.99;
    task.min_reward = task.max_reward = 1;
    task.stationary = true;  // Episodes are independent of each other.
    task.step_limit = 500;   // The controller truncates episodes, so nothing here counts steps.
  }

  rlwire::Timestep Reset() override {
    for (double& element : state_) element = random_.Uniform(-0.05, 0.05);
    return {GetObservation()};
  }

  rlwire::Timestep Step(const rlwire::Value& action) override {
    auto& [position, velocity, angle, angular_velocity] = state_;
    const double sine = std::sin(angle);
    const double cosine = std::cos(angle);
    const double centripetal_force =
        kPoleMass * kHalfLength * angular_velocity * angular_velocity * sine;
    const double force = action.index() ? force_ : -force_;
    const double base_acceleration = (force + centripetal_force) / kTotalMass;
    const double angular_acceleration =
        (kGravity * sine - cosine * base_acceleration) /
        (kHalfLength * (4.0 / 3 - kPoleMass * cosine * cosine / kTotalMass));
    const double acceleration =
        base_acceleration - kPoleMass * kHalfLength * angular_acceleration * cosine / kTotalMass;
    position += kSecondsPerStep * velocity;
    velocity += kSecondsPerStep * acceleration;
    angle += kSecondsPerStep * angular_velocity;
    angular_velocity += kSecondsPerStep * angular_acceleration;
    const bool terminated = std::abs(position) > kBounds[0] || std::abs(angle) > kBounds[2];
    return {GetObservation(), /*reward=*/1, terminated};
  }

 private:
  std::vector<double> GetObservation() const { return {state_.begin(), state_.end()}; }

  double force_;
  rlwire::Random& random_;
  State state_{};
};

int main(int argc, char** argv) { return rlwire::Serve<CartPole>(argc, argv, {"cart-pole", "2"}); }
