// A minimal agent: tabular Q-learning, with action masks.
import { serveAgent } from "rlwire";

class QLearning {
  constructor({ task, options, random }) {
    this.task = task;
    this.random = random;
    this.alpha = options.getNumber("alpha", 0.5, 0, 1);
    this.epsilon = options.getNumber("epsilon", 0.02, 0, 1);
    this.table = new Map(); // For each observation, the value of each action.
  }

  start(observation, allowed) {
    const values = this.getRow(observation);
    const bestValue = Math.max(...allowed.map((action) => values[action]));
    const bestActions = allowed.filter((action) => values[action] === bestValue);
    this.action = this.random.choose(this.random.uniform() < this.epsilon ? allowed : bestActions);
    this.lastValues = values;
    return this.action;
  }

  step(reward, observation, allowed) {
    const values = this.getRow(observation);
    this.update(reward + this.task.discount * Math.max(...allowed.map((action) => values[action])));
    return this.start(observation, allowed);
  }

  end(reward) {
    this.update(reward);
  }

  update(target) {
    this.lastValues[this.action] += this.alpha * (target - this.lastValues[this.action]);
  }

  getRow(observation) {
    const createRow = () => Array(this.task.actions.count).fill(0);
    return this.table.getOrInsertComputed(JSON.stringify(observation), createRow);
  }
}

serveAgent(QLearning, { name: "javascript-q-learning", actions: "discrete" });
