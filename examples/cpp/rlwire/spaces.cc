// Creates spaces, and converts them and tasks to and from their messages.
#include "codec.h"

namespace rlwire {
namespace {

using internal::ThrowInvalidArgument;

constexpr double kMaxElements = 1 << 25;

template <class Shape>
int CountElements(const Shape& shape) {
  double size = 1;
  for (double length : shape) size *= length;
  if (!(size >= 0 && size <= kMaxElements)) {
    ThrowInvalidArgument("a space has ", size, " elements, expected at most ", kMaxElements, ".");
  }
  return static_cast<int>(size);
}

std::vector<double> ExpandBound(std::vector<double> bound, size_t size) {
  if (bound.size() == 1) return std::vector<double>(size, bound[0]);
  if (bound.size() != size) {
    ThrowInvalidArgument("a box has ", bound.size(), " bounds, expected 1 or ", size, ".");
  }
  return bound;
}

Space CreateChoices(Space::Kind kind, const std::vector<int>& counts, DataType data_type) {
  Space space;
  space.kind = kind;
  space.data_type = data_type;
  space.low.assign(counts.size(), 0);
  for (int count : counts) space.high.push_back(count - 1.0);
  return space;
}

Space DecodeSpace(const v1::Space& message) {
  Space space;
  if (message.has_box()) {
    const v1::Box& box = message.box();
    const auto data_type = static_cast<DataType>(box.data_type() ? box.data_type() : 1);
    std::vector<int> shape(box.shape().begin(), box.shape().end());
    if (shape.empty()) shape = {1};
    space = Box({box.low().begin(), box.low().end()}, {box.high().begin(), box.high().end()}, shape,
                data_type);
  } else if (message.has_discrete()) {
    space = Discrete(CountElements(std::vector{message.discrete().count()}));
  } else if (message.has_multi_discrete()) {
    const auto& counts = message.multi_discrete().counts();
    space = MultiDiscrete({counts.begin(), counts.end()});
  } else if (message.has_multi_binary()) {
    space = MultiBinary(CountElements(message.multi_binary().shape()));
  } else if (message.has_text()) {
    const v1::Text& text = message.text();
    space = Text(text.max_length(), text.characters(), text.min_length());
  } else if (message.has_tuple() || message.has_dict()) {
    space.kind = message.has_dict() ? Space::kDict : Space::kTuple;
    for (const v1::Space& part : (message.has_dict() ? message.dict() : message.tuple()).parts()) {
      space.parts.push_back(DecodeSpace(part));
    }
  } else {
    ThrowInvalidArgument("the task has a space that is missing or of an unknown kind.");
  }
  space.name = message.name();
  return space;
}

void EncodeBound(const std::vector<double>& bound, google::protobuf::RepeatedField<double>& field) {
  const bool is_uniform = !bound.empty() && bound == std::vector(bound.size(), bound[0]);
  field.Add(bound.begin(), is_uniform ? bound.begin() + 1 : bound.end());
}

void EncodeSpace(const Space& space, v1::Space& message) {
  message.set_name(space.name);
  switch (space.kind) {
    case Space::kBox: {
      v1::Box& box = *message.mutable_box();
      box.set_data_type(static_cast<v1::DataType>(space.data_type));
      box.mutable_shape()->Add(space.shape.begin(), space.shape.end());
      EncodeBound(space.low, *box.mutable_low());
      EncodeBound(space.high, *box.mutable_high());
      break;
    }
    case Space::kDiscrete:
      message.mutable_discrete()->set_count(space.count);
      break;
    case Space::kMultiDiscrete:
      for (double high : space.high) message.mutable_multi_discrete()->add_counts(high + 1);
      break;
    case Space::kMultiBinary:
      message.mutable_multi_binary()->add_shape(space.low.size());
      break;
    case Space::kText:
      message.mutable_text()->set_min_length(space.min_length);
      message.mutable_text()->set_max_length(space.max_length);
      message.mutable_text()->set_characters(space.characters);
      break;
    case Space::kTuple:
    case Space::kDict: {
      auto* parts = space.kind == Space::kDict ? message.mutable_dict() : message.mutable_tuple();
      for (const Space& part : space.parts) EncodeSpace(part, *parts->add_parts());
      break;
    }
    case Space::kAny:
      throw std::logic_error("the constructor must set task.observations and task.actions.");
  }
}

}  // namespace

Space Box(std::vector<double> low, std::vector<double> high, std::vector<int> shape,
          DataType data_type) {
  if (data_type < DataType::kFloat64 || data_type > DataType::kBool ||
      data_type == DataType::kFloat16) {
    ThrowInvalidArgument("a box has data type ", static_cast<int>(data_type),
                         ", expected a DataType other than float16.");
  }
  Space space;
  space.kind = Space::kBox;
  space.shape = shape.empty() ? std::vector{static_cast<int>(low.size())} : std::move(shape);
  space.low = ExpandBound(std::move(low), CountElements(space.shape));
  space.high = ExpandBound(std::move(high), space.low.size());
  space.data_type = data_type;
  return space;
}

Space Discrete(int count) {
  Space space = CreateChoices(Space::kDiscrete, {count}, DataType::kInt32);
  space.count = count;
  return space;
}

Space MultiDiscrete(const std::vector<int>& counts) {
  return CreateChoices(Space::kMultiDiscrete, counts, DataType::kInt32);
}

Space MultiBinary(int size) {
  return CreateChoices(Space::kMultiBinary, std::vector<int>(size, 2), DataType::kInt8);
}

Space Text(int max_length, std::string characters, int min_length) {
  Space space;
  space.kind = Space::kText;
  space.min_length = min_length;
  space.max_length = max_length;
  space.characters = std::move(characters);
  return space;
}

Space Tuple(std::vector<Space> parts) {
  Space space;
  space.kind = Space::kTuple;
  space.parts = std::move(parts);
  return space;
}

Space Dict(std::vector<std::pair<std::string, Space>> parts) {
  Space space;
  space.kind = Space::kDict;
  for (auto& [name, part] : parts) space.parts.emplace_back(std::move(part)).name = name;
  return space;
}

Task internal::DecodeTask(const v1::Task& message) {
  Task task{DecodeSpace(message.observations()), DecodeSpace(message.actions())};
  if (message.has_discount()) task.discount = message.discount();
  if (message.has_min_reward()) task.min_reward = message.min_reward();
  if (message.has_max_reward()) task.max_reward = message.max_reward();
  task.step_limit = message.step_limit();
  task.continuing = message.continuing();
  task.stationary = message.stationary();
  return task;
}

void internal::EncodeTask(const Task& task, v1::Task& message) {
  EncodeSpace(task.observations, *message.mutable_observations());
  EncodeSpace(task.actions, *message.mutable_actions());
  message.set_discount(task.discount);
  message.set_min_reward(task.min_reward);
  message.set_max_reward(task.max_reward);
  message.set_step_limit(task.step_limit);
  message.set_continuing(task.continuing);
  message.set_stationary(task.stationary);
}

}  // namespace rlwire
