// Converts between the library's types and the messages and arrays of task.proto.
// Arrays are little-endian, and this code assumes a little-endian machine.
#pragma once

#include <sstream>

#include "rlwire.h"
#include "rlwire/v1/task.pb.h"

namespace rlwire::internal {

using Batch = google::protobuf::RepeatedPtrField<std::string>;

template <class... Parts>
std::string Concatenate(const Parts&... parts) {
  std::ostringstream text;
  text.precision(15);
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void ThrowInvalidArgument(const Parts&... parts) {
  throw InvalidArgument(Concatenate(parts...));
}

template <class T>
std::vector<T> DecodeArray(const std::string& bytes, size_t count) {
  if (bytes.size() != count * sizeof(T)) {
    ThrowInvalidArgument("an array has ", bytes.size(), " bytes, expected ", count * sizeof(T),
                         ".");
  }
  std::vector<T> values(count);
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

template <class T>
std::string EncodeArray(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

Task DecodeTask(const v1::Task& message);
void EncodeTask(const Task& task, v1::Task& message);

// Returns `count` values. The choices are validated, except in the rows for which `ignored` is 1.
std::vector<Value> DecodeBatch(const Space& space, const Batch& batch, size_t count,
                               const std::vector<uint8_t>& ignored = {});
// `label` names a value in an error, such as "the action".
void EncodeBatch(const Space& space, const std::vector<Value>& values, const char* label,
                 Batch& batch);
// Returns a value of the right size, for a row that the client ignores.
Value CreateZeros(const Space& space);

}  // namespace rlwire::internal
