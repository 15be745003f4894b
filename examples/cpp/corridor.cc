// A minimal environment: walk to the right end of a slippery corridor, at a reward of -1 a step.
#include <algorithm>

#include "rlwire.h"
using namespace rlwire;

struct Corridor : Environment {
  explicit Corridor(const Context& context)
      : random(context.random),
        length(context.options.GetInteger("length", 6, 2, 1000)),
        slip(context.options.GetNumber("slip", 0.1, 0, 1)) {
    task = {Discrete(length), Discrete(2)};
    task.step_limit = 200;
    task.stationary = true;
  }

  Timestep Reset() override {
    position = 0;
    return {position};
  }

  Timestep Step(const Value& action) override {
    const bool has_slipped = random.Uniform() < slip;
    const bool moves_right = (action.index() == 1) != has_slipped;
    position = std::max(position + (moves_right ? 1 : -1), 0);
    return {position, /*reward=*/-1, /*terminated=*/position == length - 1};
  }

  Random& random;
  int length;
  double slip;
  int position = 0;
};

int main(int argc, char** argv) { return Serve<Corridor>(argc, argv, {"cpp-corridor"}); }
