/** The sfc32 generator. Math.random takes no seed, and its state cannot be saved. */
export class Random {
  constructor(seed, stream = 0) {
    this.setSeed(seed, stream);
  }

  setSeed(seed, stream = 0) {
    this.state = Uint32Array.of(stream, seed, seed / 2 ** 32, 1);
    for (let i = 0; i < 12; i++) this.uniform(); // Decorrelates adjacent seeds.
  }

  uniform(low = 0, high = 1) {
    const { state } = this;
    const sum = (state[0] + state[1] + state[3]++) >>> 0;
    state[0] = state[1] ^ (state[1] >>> 9);
    state[1] = state[2] * 9;
    state[2] = ((state[2] << 21) | (state[2] >>> 11)) + sum;
    return low + (high - low) * (sum / 2 ** 32);
  }

  integer(count) {
    return Math.floor(this.uniform() * count);
  }

  choose(items) {
    return items[this.integer(items.length)];
  }
}
