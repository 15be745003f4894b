// Puddle world: cross the unit square to its top right corner, and avoid two puddles.
// Observation: x and y. Actions: left, right, down, up. Reward: -1 a step, and less in a puddle.
import { box, discrete, serveEnvironment } from "rlwire";

const MOVES = [
  { dx: -0.05, dy: 0 },
  { dx: 0.05, dy: 0 },
  { dx: 0, dy: -0.05 },
  { dx: 0, dy: 0.05 },
];
const PUDDLE_RADIUS = 0.1; // A puddle is every point within this distance of its line segment.
const PUDDLES = [
  { left: 0.1, right: 0.45, bottom: 0.75, top: 0.75 },
  { left: 0.45, right: 0.45, bottom: 0.4, top: 0.8 },
];
const TASK = {
  observations: box(0, 1, [2]),
  actions: discrete(MOVES.length),
  minReward: -81,
  maxReward: -1,
  stationary: true, // Episodes are independent of each other.
  stepLimit: 1000, // The controller truncates episodes, so the environment need not count steps.
};

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** One run. */
class PuddleWorld {
  task = TASK;

  constructor({ options, random }) {
    this.noise = options.getNumber("noise", 0.02, 0, 1);
    this.random = random;
  }

  reset() {
    this.x = 0.3 * this.random.uniform();
    this.y = 0.3 + 0.3 * this.random.uniform();
    return { observation: [this.x, this.y] };
  }

  step(action) {
    this.x = clamp(this.x + MOVES[action].dx + this.sampleNoise(), 0, 1);
    this.y = clamp(this.y + MOVES[action].dy + this.sampleNoise(), 0, 1);
    const { x, y } = this;
    let reward = -1;
    for (const { left, right, bottom, top } of PUDDLES) {
      const distance = Math.hypot(x - clamp(x, left, right), y - clamp(y, bottom, top));
      reward -= 400 * Math.max(PUDDLE_RADIUS - distance, 0);
    }
    return { observation: [x, y], reward, terminated: x + y >= 1.9 };
  }

  sampleNoise() {
    return this.noise * (2 * this.random.uniform() - 1);
  }
}

serveEnvironment(PuddleWorld, { name: "puddle-world" });
