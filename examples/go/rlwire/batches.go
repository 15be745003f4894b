package rlwire

import (
	"encoding/binary"
	"fmt"
	"math"
)

var littleEndian = binary.LittleEndian

// numberCodec converts between a number and the bits of one element of an array.
type numberCodec struct {
	size     int // In bytes.
	toNumber func(bits uint64) float64
	toBits   func(number float64) uint64
}

func createIntegerCodec[T int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64]() numberCodec {
	return numberCodec{
		size:     binary.Size(T(0)),
		toNumber: func(bits uint64) float64 { return float64(T(bits)) },
		toBits: func(number float64) uint64 {
			if float64(T(number)) != number {
				panic(fmt.Sprintf("a value has %g, expected an integer that fits in %T.", number, T(0)))
			}
			return uint64(T(number))
		},
	}
}

var numberCodecs = map[DataType]numberCodec{
	Float64: {8, math.Float64frombits, math.Float64bits},
	Float32: {
		4,
		func(bits uint64) float64 { return float64(math.Float32frombits(uint32(bits))) },
		func(number float64) uint64 { return uint64(math.Float32bits(float32(number))) },
	},
	Int8:   createIntegerCodec[int8](),
	Int16:  createIntegerCodec[int16](),
	Int32:  createIntegerCodec[int32](),
	Int64:  createIntegerCodec[int64](),
	Uint8:  createIntegerCodec[uint8](),
	Uint16: createIntegerCodec[uint16](),
	Uint32: createIntegerCodec[uint32](),
	Uint64: createIntegerCodec[uint64](),
	Bool:   createIntegerCodec[uint8](),
}

func getNumberCodec(dataType DataType) numberCodec {
	codec, isSupported := numberCodecs[dataType]
	if !isSupported {
		Reject("a box has data type %d, expected a DataType other than float16.", dataType)
	}
	return codec
}

func decodeArray(dataType DataType, data []byte, count int) []float64 {
	codec := getNumberCodec(dataType)
	if len(data) != count*codec.size {
		Reject("an array has %d bytes, expected %d.", len(data), count*codec.size)
	}
	numbers := make([]float64, count)
	for i := range numbers {
		var word [8]byte
		copy(word[:], data[i*codec.size:(i+1)*codec.size])
		numbers[i] = codec.toNumber(littleEndian.Uint64(word[:]))
	}
	return numbers
}

func encodeArray(dataType DataType, numbers []float64) []byte {
	codec := getNumberCodec(dataType)
	data := make([]byte, len(numbers)*codec.size+8) // Each element is written as 8 bytes.
	for i, number := range numbers {
		littleEndian.PutUint64(data[i*codec.size:], codec.toBits(number))
	}
	return data[:len(data)-8]
}

// listLeaves returns the parts of space that are not composite, depth first.
func listLeaves(space Space) (leaves []Space) {
	if space.Kind != KindTuple && space.Kind != KindDict {
		return []Space{space}
	}
	for _, part := range space.Parts {
		leaves = append(leaves, listLeaves(part)...)
	}
	return leaves
}

// decodeBatch returns count values of the space that has leaves.
func decodeBatch(leaves []Space, arrays [][]byte, count int) []Value {
	if len(arrays) != len(leaves) {
		Reject("a batch has %d arrays, expected %d.", len(arrays), len(leaves))
	}
	values := make([]Value, count)
	for i, leaf := range leaves {
		if leaf.Kind == KindText {
			decodeTexts(arrays[i], values)
			continue
		}
		size := len(leaf.Low)
		numbers := decodeArray(leaf.DataType, arrays[i], count*size)
		for row := range values {
			values[row].Numbers = append(values[row].Numbers, numbers[row*size:(row+1)*size]...)
		}
	}
	return values
}

func decodeTexts(data []byte, values []Value) {
	for row := range values {
		if len(data) < 4 || int(littleEndian.Uint32(data)) > len(data)-4 {
			Reject("an array has fewer than %d texts.", len(values))
		}
		end := 4 + littleEndian.Uint32(data)
		values[row].Texts = append(values[row].Texts, string(data[4:end]))
		data = data[end:]
	}
}

// encodeBatch inverts decodeBatch. label names a value in an error, such as "the action".
func encodeBatch(leaves []Space, values []Value, label string) [][]byte {
	zeros := createZeros(leaves)
	for _, value := range values {
		if len(value.Numbers) != len(zeros.Numbers) || len(value.Texts) != len(zeros.Texts) {
			panic(fmt.Sprintf("%s has %d numbers and %d texts, expected %d and %d.", label,
				len(value.Numbers), len(value.Texts), len(zeros.Numbers), len(zeros.Texts)))
		}
	}
	arrays := make([][]byte, len(leaves))
	numberOffset, textIndex := 0, 0
	for i, leaf := range leaves {
		if leaf.Kind == KindText {
			for _, value := range values {
				text := value.Texts[textIndex]
				arrays[i] = append(littleEndian.AppendUint32(arrays[i], uint32(len(text))), text...)
			}
			textIndex++
			continue
		}
		size := len(leaf.Low)
		numbers := make([]float64, 0, len(values)*size)
		for _, value := range values {
			numbers = append(numbers, value.Numbers[numberOffset:numberOffset+size]...)
		}
		arrays[i] = encodeArray(leaf.DataType, numbers)
		numberOffset += size
	}
	return arrays
}

// createZeros returns a value of the right size, for a row that the client ignores.
func createZeros(leaves []Space) (value Value) {
	for _, leaf := range leaves {
		value.Numbers = append(value.Numbers, make([]float64, len(leaf.Low))...)
		if leaf.Kind == KindText {
			value.Texts = append(value.Texts, "")
		}
	}
	return value
}
