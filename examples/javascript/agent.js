// Sarsa(λ) over a Fourier basis.
import { Diverged, InvalidArgument, serveAgent } from "rlwire";

const MAX_WEIGHTS = 65536;

/** cos(π c·x) for each vector c of integers from 0 to `order`, with x scaled to [0, 1]. */
class FourierBasis {
  constructor(box, order) {
    this.low = box.low;
    this.width = box.low.map((low, i) => box.high[i] - low);
    const isBounded = this.width.every((width) => width > 0 && width < 1e30);
    if (!isBounded) throw new InvalidArgument("it needs bounded observations.");
    this.size = (order + 1) ** box.size;
    this.coefficients = Array.from({ length: this.size }, (_, k) =>
      this.low.map((_, i) => Math.floor(k / (order + 1) ** i) % (order + 1)),
    );
    // Higher frequencies get smaller step sizes.
    this.stepScales = this.coefficients.map((c) => 1 / (Math.hypot(...c) || 1));
    this.angles = new Float64Array(box.size);
  }

  /** Fill `features` for `observation`. */
  computeFeatures(observation, features) {
    const { angles, coefficients, low, width } = this;
    for (let i = 0; i < angles.length; i++) {
      angles[i] = (Math.PI * (observation[i] - low[i])) / width[i];
    }
    for (let k = 0; k < features.length; k++) {
      let angle = 0;
      for (let i = 0; i < angles.length; i++) angle += coefficients[k][i] * angles[i];
      features[k] = Math.cos(angle);
    }
  }
}

/** One run. Sutton & Barto (2018), section 12.7, with accumulating traces. */
class Sarsa {
  constructor({ task, options, random, getShared }) {
    const order = options.getInteger("order", 3, 1, 100);
    this.alpha = options.getNumber("alpha", 0.002, 0, 1);
    this.lambda = options.getNumber("lambda", 0.9, 0, 1);
    this.gamma = options.getNumber("gamma", task.discount, 0, 1);
    this.epsilon = options.getNumber("epsilon", 0, 0, 1);
    const weightCount = task.actions.count * (order + 1) ** task.observations.size;
    if (weightCount > MAX_WEIGHTS) {
      throw new InvalidArgument(
        `order ${order} needs ${weightCount} weights on this task, but the limit is ${MAX_WEIGHTS}.`,
      );
    }
    this.random = random;
    this.basis = getShared(() => new FourierBasis(task.observations, order));
    this.weights = new Float64Array(weightCount);
    this.trace = new Float64Array(weightCount);
    this.features = new Float64Array(this.basis.size);
    this.lastAction = 0;
    this.isLearning = true;
  }

  start(observation, allowed) {
    this.trace.fill(0);
    this.basis.computeFeatures(observation, this.features);
    this.lastAction = this.selectAction(allowed);
    return this.addToTrace();
  }

  step(reward, observation, allowed) {
    const lastValue = this.computeValue(this.lastAction);
    this.basis.computeFeatures(observation, this.features);
    this.lastAction = this.selectAction(allowed);
    this.update(reward + this.gamma * this.computeValue(this.lastAction) - lastValue);
    return this.addToTrace();
  }

  end(reward) {
    this.update(reward - this.computeValue(this.lastAction));
  }

  setLearning(learning) {
    this.isLearning = learning;
  }

  getState() {
    return new Uint8Array(this.weights.buffer);
  }

  setState(state) {
    if (state.length !== this.weights.byteLength) {
      throw new Error(`it has ${state.length} bytes, expected ${this.weights.byteLength}.`);
    }
    new Uint8Array(this.weights.buffer).set(state);
  }

  // Between episodes, the weights are the only state.
  getSnapshot() {
    return this.getState();
  }

  setSnapshot(snapshot) {
    this.setState(snapshot);
  }

  computeValue(action) {
    const { features, weights } = this;
    const row = action * features.length;
    let sum = 0;
    for (let k = 0; k < features.length; k++) sum += weights[row + k] * features[k];
    return sum;
  }

  /** Select an ε-greedy action, breaking ties at random. */
  selectAction(allowed) {
    const { random } = this;
    if (this.isLearning && random.uniform() < this.epsilon) return random.choose(allowed);
    let bestValue = -Infinity;
    let bestAction = allowed[0];
    let tieCount = 0;
    for (const action of allowed) {
      const value = this.computeValue(action);
      if (value > bestValue) {
        bestValue = value;
        bestAction = action;
        tieCount = 1;
      } else if (value === bestValue && random.integer(++tieCount) === 0) {
        bestAction = action;
      }
    }
    return bestAction;
  }

  update(tdError) {
    if (!this.isLearning) return;
    if (!Number.isFinite(tdError)) throw new Diverged();
    const { basis, weights, trace, alpha, gamma, lambda } = this;
    for (let row = 0; row < weights.length; row += basis.size) {
      for (let k = 0; k < basis.size; k++) {
        weights[row + k] += alpha * tdError * basis.stepScales[k] * trace[row + k];
        trace[row + k] *= gamma * lambda;
      }
    }
  }

  /** Add the features to the trace of the latest action, and return that action. */
  addToTrace() {
    const { features, trace, lastAction } = this;
    for (let k = 0; k < features.length; k++)
      trace[lastAction * features.length + k] += features[k];
    return lastAction;
  }
}

serveAgent(Sarsa, {
  name: "javascript-sarsa",
  version: "2",
  observations: "box",
  actions: "discrete",
});
