import { InvalidArgument } from "./errors.js";

/** A session's options. Reading one declares it, and records its effective value. */
export class Options {
  #texts;
  effective = {};

  constructor(texts) {
    this.#texts = new Map(Object.entries(texts));
  }

  getNumber(name, defaultValue, min = -Infinity, max = Infinity) {
    const text = this.getText(name, String(defaultValue));
    const value = text.trim() ? Number(text) : NaN;
    if (!(value >= min && value <= max)) {
      throw new InvalidArgument(`${name} must be from ${min} to ${max}, not ${text}.`);
    }
    this.effective[name] = String(value);
    return value;
  }

  getInteger(name, defaultValue, min, max) {
    const value = this.getNumber(name, defaultValue, min, max);
    if (!Number.isInteger(value)) {
      throw new InvalidArgument(`${name} must be an integer, not ${value}.`);
    }
    return value;
  }

  getBoolean(name, defaultValue) {
    const text = this.getText(name, String(defaultValue));
    if (text !== "true" && text !== "false") {
      throw new InvalidArgument(`${name} must be true or false, not ${text}.`);
    }
    return text === "true";
  }

  getText(name, defaultValue) {
    this.effective[name] = this.#texts.get(name) ?? defaultValue;
    return this.effective[name];
  }

  /** Throw if the client set an option that the constructor has not read. */
  rejectUnread() {
    const names = Object.keys(this.effective);
    const unknownName = this.#texts.keys().find((name) => !names.includes(name));
    if (unknownName !== undefined) {
      const hint = names.length ? `Choose from ${names.join(", ")}.` : "It takes none.";
      throw new InvalidArgument(`it has no option ${unknownName}. ${hint}`);
    }
  }
}
