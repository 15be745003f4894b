// Converts between values, one for each lane, and batches.
#include <limits>

#include "codec.h"

namespace rlwire::internal {
namespace {

// Calls `visit` with each part of `space` that is not composite, depth first.
void VisitLeaves(const Space& space, const std::function<void(const Space&)>& visit) {
  if (space.kind != Space::kTuple && space.kind != Space::kDict) return visit(space);
  for (const Space& part : space.parts) VisitLeaves(part, visit);
}

// Calls `visit` with a zero of the type in which the numbers of `leaf` are encoded.
template <class Visit>
void VisitElementType(const Space& leaf, Visit visit) {
  switch (leaf.data_type) {
    case DataType::kFloat32:
      return visit(float{});
    case DataType::kInt8:
      return visit(int8_t{});
    case DataType::kInt16:
      return visit(int16_t{});
    case DataType::kInt32:
      return visit(int32_t{});
    case DataType::kInt64:
      return visit(int64_t{});
    case DataType::kBool:
    case DataType::kUint8:
      return visit(uint8_t{});
    case DataType::kUint16:
      return visit(uint16_t{});
    case DataType::kUint32:
      return visit(uint32_t{});
    case DataType::kUint64:
      return visit(uint64_t{});
    default:
      return visit(double{});
  }
}

void DecodeTexts(const std::string& bytes, std::vector<Value>& values) {
  size_t end = 0;
  for (Value& value : values) {
    const size_t start = end + sizeof(uint32_t);
    end = start + DecodeArray<uint32_t>(bytes.substr(end, sizeof(uint32_t)), 1)[0];
    if (end > bytes.size())
      ThrowInvalidArgument("an array has fewer than ", values.size(), " texts.");
    value.texts.push_back(bytes.substr(start, end - start));
  }
}

// Users' code indexes tables with a choice, so an invalid one must not reach it.
void CheckChoices(const Space& leaf, const double* choices) {
  for (size_t i = 0; i < leaf.high.size(); ++i) {
    if (choices[i] < 0 || choices[i] > leaf.high[i]) {
      ThrowInvalidArgument("a choice must be from 0 to ", leaf.high[i], ", not ", choices[i], ".");
    }
  }
}

template <class T>
T ConvertNumber(double number, const char* label) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    const bool is_in_range = number >= Limits::min() && number < std::ldexp(1, Limits::digits);
    if (!is_in_range || number != std::floor(number)) {
      throw std::logic_error(Concatenate(label, " has ", number, ", expected an integer from ",
                                         +Limits::min(), " to ", +Limits::max(), "."));
    }
  }
  return static_cast<T>(number);
}

}  // namespace

std::vector<Value> DecodeBatch(const Space& space, const Batch& batch, size_t count,
                               const std::vector<uint8_t>& ignored) {
  std::vector<Value> values(count);
  int array_index = 0;
  VisitLeaves(space, [&](const Space& leaf) {
    if (array_index == batch.size()) ThrowInvalidArgument("a batch lacks array ", array_index, ".");
    const std::string& bytes = batch[array_index++];
    if (leaf.kind == Space::kText) return DecodeTexts(bytes, values);
    const size_t size = leaf.low.size();
    VisitElementType(leaf, [&](auto zero) {
      const auto array = DecodeArray<decltype(zero)>(bytes, count * size);
      for (size_t row = 0; row < count; ++row) {
        std::vector<double>& numbers = values[row].numbers;
        numbers.insert(numbers.end(), array.begin() + row * size, array.begin() + (row + 1) * size);
        if (leaf.kind != Space::kBox && (ignored.empty() || !ignored[row])) {
          CheckChoices(leaf, numbers.data() + numbers.size() - size);
        }
      }
    });
  });
  return values;
}

void EncodeBatch(const Space& space, const std::vector<Value>& values, const char* label,
                 Batch& batch) {
  const Value zeros = CreateZeros(space);
  for (const Value& value : values) {
    if (value.numbers.size() != zeros.numbers.size() || value.texts.size() != zeros.texts.size()) {
      throw std::logic_error(Concatenate(label, " has ", value.numbers.size(), " numbers and ",
                                         value.texts.size(), " texts, expected ",
                                         zeros.numbers.size(), " and ", zeros.texts.size(), "."));
    }
  }
  size_t number_offset = 0;
  size_t text_index = 0;
  VisitLeaves(space, [&](const Space& leaf) {
    std::string& bytes = *batch.Add();
    if (leaf.kind == Space::kText) {
      for (const Value& value : values) {
        const std::string& text = value.texts[text_index];
        bytes += EncodeArray(std::vector{static_cast<uint32_t>(text.size())}) + text;
      }
      ++text_index;
      return;
    }
    const size_t size = leaf.low.size();
    VisitElementType(leaf, [&](auto zero) {
      std::vector<decltype(zero)> array;
      array.reserve(values.size() * size);
      for (const Value& value : values) {
        for (size_t i = number_offset; i < number_offset + size; ++i) {
          array.push_back(ConvertNumber<decltype(zero)>(value.numbers[i], label));
        }
      }
      bytes = EncodeArray(array);
    });
    number_offset += size;
  });
}

Value CreateZeros(const Space& space) {
  Value value;
  VisitLeaves(space, [&](const Space& leaf) {
    value.numbers.resize(value.numbers.size() + leaf.low.size());
    if (leaf.kind == Space::kText) value.texts.emplace_back();
  });
  return value;
}

}  // namespace rlwire::internal
