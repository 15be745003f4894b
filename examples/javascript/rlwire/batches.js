// Converts between the values of a space, one for each lane, and the batches of task.proto.
// Typed arrays have the machine's byte order, so this assumes a little-endian machine.
import { inspect } from "node:util";
import { InvalidArgument } from "./errors.js";

const ARRAY_TYPES = {
  float64: Float64Array,
  float32: Float32Array,
  float16: Float16Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
};

/** Return `bytes` as an `ArrayType` of `length` numbers. It copies, as `bytes` may be unaligned. */
export function decodeArray(ArrayType, bytes, length) {
  const size = length * ArrayType.BYTES_PER_ELEMENT;
  if (bytes?.length !== size) {
    throw new InvalidArgument(`an array has ${bytes?.length ?? 0} bytes, expected ${size}.`);
  }
  return new ArrayType(new Uint8Array(bytes).buffer);
}

export function encodeArray(array) {
  return Buffer.from(array.buffer);
}

/** Return the `count` values of `space` in the batch `arrays`. */
export function decodeBatch(space, arrays, count) {
  return decodeValues(space, arrays.values(), count);
}

function decodeValues(space, arrays, count) {
  const createValues = (getValue) => Array.from({ length: count }, (_, row) => getValue(row));
  if (space.parts) {
    const columns = space.parts.map((part) => decodeValues(part, arrays, count));
    const tuples = createValues((row) => columns.map((column) => column[row]));
    if (!space.keys) return tuples;
    return tuples.map((items) => Object.fromEntries(space.keys.map((key, i) => [key, items[i]])));
  }
  const bytes = arrays.next().value;
  if (space.kind === "text") return decodeTexts(bytes ?? Buffer.alloc(0), count);
  if (space.kind === "discrete") return decodeArray(Int32Array, bytes, count);
  const { size } = space;
  let numbers = decodeArray(getArrayType(space), bytes, count * size);
  if (isBigIntBox(space)) numbers = Float64Array.from(numbers, Number);
  return createValues((row) => numbers.subarray(row * size, (row + 1) * size));
}

function decodeTexts(bytes, count) {
  let end = 0;
  return Array.from({ length: count }, () => {
    const start = end + 4;
    end = start <= bytes.length ? start + bytes.readUInt32LE(end) : Infinity;
    if (end > bytes.length) throw new InvalidArgument(`an array has fewer than ${count} texts.`);
    return bytes.toString("utf8", start, end);
  });
}

/** In place of a value in `encodeBatch`, this is encoded as zeros. */
export const IGNORED = Symbol("ignored");

/** Return the batch of `values`. `label` names a value in an error, such as "the action". */
export function encodeBatch(space, values, label) {
  const fail = (value, expected) => {
    const valueText = inspect(value, { maxArrayLength: 8, breakLength: Infinity });
    throw new TypeError(`${label} is ${valueText}, expected ${expected}.`);
  };
  if (space.parts) {
    return space.parts.flatMap((part, i) => {
      const key = space.keys?.[i] ?? i;
      const items = values.map((value) => (value === IGNORED ? value : value?.[key]));
      return encodeBatch(part, items, `${label}[${inspect(key)}]`);
    });
  }
  if (space.kind === "text") return [encodeTexts(values, fail)];
  if (space.kind !== "discrete") return [encodeNumbers(space, values, fail)];
  const indices = new Int32Array(values.length);
  values.forEach((value, row) => {
    if (value === IGNORED) return;
    if (!(Number.isInteger(value) && value >= 0 && value < space.count)) {
      fail(value, `an integer from 0 to ${space.count - 1}`);
    }
    indices[row] = value;
  });
  return [encodeArray(indices)];
}

function encodeTexts(values, fail) {
  const chunks = values.flatMap((value) => {
    if (value !== IGNORED && typeof value !== "string") fail(value, "a string");
    const bytes = Buffer.from(value === IGNORED ? "" : value);
    return [encodeArray(Uint32Array.of(bytes.length)), bytes];
  });
  return Buffer.concat(chunks);
}

function encodeNumbers(space, values, fail) {
  const { size } = space;
  const isFloat = space.dtype?.startsWith("float");
  const isBigInt = isBigIntBox(space);
  const output = new (getArrayType(space))(values.length * size);
  values.forEach((value, row) => {
    if (value === IGNORED) return;
    let numbers = typeof value === "number" ? [value] : value;
    if (Array.isArray(numbers?.[0])) numbers = numbers.flat(Infinity);
    if (numbers?.length !== size) fail(value, `${size} numbers`);
    for (let i = 0, index = row * size; i < size; i++, index++) {
      output[index] = isBigInt ? BigInt(numbers[i]) : numbers[i];
      // A typed array would silently wrap or truncate.
      if (!isFloat && Number(output[index]) !== Number(numbers[i])) {
        fail(value, `integers that fit in ${output.constructor.name}`);
      }
    }
  });
  return encodeArray(output);
}

function getArrayType(space) {
  if (space.kind !== "box") return space.kind === "multiBinary" ? Int8Array : Int32Array;
  if (!Object.hasOwn(ARRAY_TYPES, space.dtype)) {
    const names = Object.keys(ARRAY_TYPES).join(", ");
    throw new InvalidArgument(`a box has the dtype ${space.dtype}, expected one of ${names}.`);
  }
  return ARRAY_TYPES[space.dtype];
}

function isBigIntBox(space) {
  return space.dtype === "int64" || space.dtype === "uint64";
}
