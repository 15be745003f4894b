package rlwire

import (
	"math"

	pb "rlwire/v1"
)

const maxElements = 1 << 25

// Value is an observation or an action: the numbers and the texts of all parts of its space, depth
// first. A discrete choice is an index from 0.
type Value struct {
	Numbers []float64
	Texts   []string
}

// Index returns a value of a Discrete space.
func Index(index int) Value { return Numbers(float64(index)) }

// Numbers returns a value that has no text.
func Numbers(numbers ...float64) Value { return Value{Numbers: numbers} }

// Index returns the choice in a value of a Discrete space.
func (v Value) Index() int { return int(v.Numbers[0]) }

// Kind is the kind of a space.
type Kind string

// The kinds of spaces.
const (
	KindBox           Kind = "box"
	KindDiscrete      Kind = "discrete"
	KindMultiDiscrete Kind = "multiDiscrete"
	KindMultiBinary   Kind = "multiBinary"
	KindText          Kind = "text"
	KindTuple         Kind = "tuple"
	KindDict          Kind = "dict"
)

// DataType is the type in which the numbers of a Box are sent.
type DataType int

// The data types, numbered as in task.proto. The library does not support 3, which is float16.
const (
	Float64 DataType = iota + 1
	Float32
	_
	Int8
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Bool
)

// Space is a set of values. The functions that follow it create each kind.
type Space struct {
	Kind                 Kind
	Name                 string    // The key, if this is a part of a Dict.
	Low, High            []float64 // The bounds of each number, unless this is a Text, Tuple or Dict.
	Count                int       // Discrete: the number of choices.
	Shape                []int     // Box.
	DataType             DataType  // Box.
	MinLength, MaxLength int       // Text.
	Characters           string    // Text.
	Parts                []Space   // Tuple and Dict.
}

// Box returns a space of Float64 arrays. Each bound has one number, or one for each element. The
// default shape is that of low.
func Box(low, high []float64, shape ...int) Space {
	if len(shape) == 0 {
		shape = []int{len(low)}
	}
	size := countElements(shape)
	low, high = expandBound(low, size), expandBound(high, size)
	return Space{Kind: KindBox, Low: low, High: high, Shape: shape, DataType: Float64}
}

// Discrete returns a space of count choices.
func Discrete(count int) Space {
	space := MultiDiscrete(count)
	space.Kind, space.Count = KindDiscrete, count
	return space
}

// MultiDiscrete returns a space with one choice for each of counts.
func MultiDiscrete(counts ...int) Space {
	space := Space{Kind: KindMultiDiscrete, Low: make([]float64, len(counts)), DataType: Int32}
	for _, count := range counts {
		space.High = append(space.High, float64(count-1))
	}
	return space
}

// MultiBinary returns a space of size flags, each 0 or 1.
func MultiBinary(size int) Space {
	space := Box([]float64{0}, []float64{1}, size)
	space.Kind, space.DataType = KindMultiBinary, Int8
	return space
}

// Text returns a space of strings.
func Text(maxLength int, characters string) Space {
	return Space{Kind: KindText, MaxLength: maxLength, Characters: characters}
}

// Tuple returns a space with one value for each of parts.
func Tuple(parts ...Space) Space { return Space{Kind: KindTuple, Parts: parts} }

// Dict is like Tuple, for parts that are results of WithName.
func Dict(parts ...Space) Space { return Space{Kind: KindDict, Parts: parts} }

// WithName returns the space as a part of a Dict.
func (s Space) WithName(name string) Space {
	s.Name = name
	return s
}

// Task is the problem that an environment poses. task.proto describes each field.
type Task struct {
	Observations, Actions Space
	Discount              float64 // In an environment's task, 0 means 1.
	MinReward, MaxReward  float64 // In an environment's task, two zeros mean unbounded.
	StepLimit             int     // rlwire truncates episodes after this many steps. 0 means never.
	Continuing            bool    // True if episodes never terminate.
	Stationary            bool    // True if no state but Random's persists between episodes.
}

func countElements(shape []int) int {
	size := 1.0
	for _, length := range shape {
		size *= float64(length)
	}
	if !(size >= 0 && size <= maxElements) {
		Reject("a space has %g elements, expected at most %d.", size, maxElements)
	}
	return int(size)
}

func expandBound(bound []float64, size int) []float64 {
	if len(bound) != 1 && len(bound) != size {
		Reject("a box has %d bounds, expected 1 or %d.", len(bound), size)
	}
	expanded := make([]float64, size)
	for i := range expanded {
		expanded[i] = bound[i%len(bound)]
	}
	return expanded
}

// compressBound inverts expandBound.
func compressBound(bound []float64) []float64 {
	for _, number := range bound {
		if number != bound[0] {
			return bound
		}
	}
	return bound[:1]
}

func mapSlice[From, To any](items []From, convert func(From) To) []To {
	results := make([]To, len(items))
	for i, item := range items {
		results[i] = convert(item)
	}
	return results
}

func toInt(number uint32) int { return int(number) }

func decodeSpace(message *pb.Space) (space Space) {
	switch kind := message.GetKind().(type) {
	case *pb.Space_Box:
		shape := mapSlice(kind.Box.Shape, toInt)
		if len(shape) == 0 {
			shape = []int{1}
		}
		space = Box(kind.Box.Low, kind.Box.High, shape...)
		if kind.Box.DataType != pb.DataType_DATA_TYPE_UNSPECIFIED {
			space.DataType = DataType(kind.Box.DataType)
		}
		getNumberCodec(space.DataType)
	case *pb.Space_Discrete:
		space = Discrete(countElements([]int{int(kind.Discrete.Count)}))
	case *pb.Space_MultiDiscrete:
		space = MultiDiscrete(mapSlice(kind.MultiDiscrete.Counts, toInt)...)
	case *pb.Space_MultiBinary:
		space = MultiBinary(countElements(mapSlice(kind.MultiBinary.Shape, toInt)))
	case *pb.Space_Text:
		space = Text(int(kind.Text.MaxLength), kind.Text.Characters)
		space.MinLength = int(kind.Text.MinLength)
	case *pb.Space_Tuple:
		space = Tuple(mapSlice(kind.Tuple.Parts, decodeSpace)...)
	case *pb.Space_Dict:
		space = Dict(mapSlice(kind.Dict.Parts, decodeSpace)...)
	default:
		Reject("the task has a space that is missing or of an unknown kind.")
	}
	return space.WithName(message.Name)
}

func encodeSpace(s Space) *pb.Space {
	message := &pb.Space{Name: s.Name}
	switch s.Kind {
	case KindBox:
		message.Kind = &pb.Space_Box{Box: &pb.Box{
			DataType: pb.DataType(s.DataType),
			Shape:    mapSlice(s.Shape, func(length int) uint32 { return uint32(length) }),
			Low:      compressBound(s.Low),
			High:     compressBound(s.High),
		}}
	case KindDiscrete:
		message.Kind = &pb.Space_Discrete{Discrete: &pb.Discrete{Count: uint32(s.Count)}}
	case KindMultiDiscrete:
		counts := mapSlice(s.High, func(high float64) uint32 { return uint32(high + 1) })
		message.Kind = &pb.Space_MultiDiscrete{MultiDiscrete: &pb.MultiDiscrete{Counts: counts}}
	case KindMultiBinary:
		shape := []uint32{uint32(len(s.Low))}
		message.Kind = &pb.Space_MultiBinary{MultiBinary: &pb.MultiBinary{Shape: shape}}
	case KindText:
		message.Kind = &pb.Space_Text{Text: &pb.Text{
			MinLength: uint32(s.MinLength), MaxLength: uint32(s.MaxLength), Characters: s.Characters,
		}}
	case KindTuple:
		message.Kind = &pb.Space_Tuple{Tuple: &pb.Composite{Parts: mapSlice(s.Parts, encodeSpace)}}
	case KindDict:
		message.Kind = &pb.Space_Dict{Dict: &pb.Composite{Parts: mapSlice(s.Parts, encodeSpace)}}
	default:
		panic("the task must have Observations and Actions, such as Discrete(2).")
	}
	return message
}

func decodeTask(message *pb.Task) Task {
	dereference := func(number *float64, defaultValue float64) float64 {
		if number == nil {
			return defaultValue
		}
		return *number
	}
	observations, actions := decodeSpace(message.GetObservations()), decodeSpace(message.GetActions())
	return Task{
		Observations: observations,
		Actions:      actions,
		Discount:     dereference(message.Discount, 1),
		MinReward:    dereference(message.MinReward, math.Inf(-1)),
		MaxReward:    dereference(message.MaxReward, math.Inf(1)),
		StepLimit:    int(message.StepLimit),
		Continuing:   message.Continuing,
		Stationary:   message.Stationary,
	}
}

func encodeTask(task Task) *pb.Task {
	message := &pb.Task{
		Observations: encodeSpace(task.Observations),
		Actions:      encodeSpace(task.Actions),
		StepLimit:    uint64(task.StepLimit),
		Continuing:   task.Continuing,
		Stationary:   task.Stationary,
	}
	if task.Discount != 0 {
		message.Discount = &task.Discount
	}
	if task.MinReward != 0 || task.MaxReward != 0 {
		message.MinReward, message.MaxReward = &task.MinReward, &task.MaxReward
	}
	return message
}
