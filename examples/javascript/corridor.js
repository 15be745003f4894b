// A minimal environment: walk to the right end of a slippery corridor, at a reward of -1 a step.
import { discrete, serveEnvironment } from "rlwire";

class Corridor {
  constructor({ options, random }) {
    this.random = random;
    this.length = options.getInteger("length", 6, 2, 1000);
    this.slip = options.getNumber("slip", 0.1, 0, 1);
    const spaces = { observations: discrete(this.length), actions: discrete(2) };
    this.task = { ...spaces, stepLimit: 200, stationary: true };
  }

  reset() {
    this.position = 0;
    return { observation: this.position };
  }

  step(action) {
    const hasSlipped = this.random.uniform() < this.slip;
    const movesRight = (action === 1) !== hasSlipped;
    this.position = Math.max(this.position + (movesRight ? 1 : -1), 0);
    const terminated = this.position === this.length - 1;
    return { observation: this.position, reward: -1, terminated };
  }
}

serveEnvironment(Corridor, { name: "javascript-corridor" });
