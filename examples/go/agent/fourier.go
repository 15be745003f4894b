package main

import (
	"math"

	"rlwire"
)

// fourierBasis is cos(π c·x) for each vector c of integers from 0 to an order, with x in [0, 1].
type fourierBasis struct {
	low, width, stepScales []float64
	coefficients           [][]float64
}

func newFourierBasis(box rlwire.Space, order int) *fourierBasis {
	low := box.Low
	b := &fourierBasis{low: low, width: make([]float64, len(low))}
	for i := range low {
		if b.width[i] = box.High[i] - low[i]; !(b.width[i] > 0 && b.width[i] < 1e30) {
			rlwire.Reject("it needs bounded observations.")
		}
	}
	for k := 0; k < int(math.Pow(float64(order+1), float64(len(low)))); k++ {
		c := make([]float64, len(low))
		digits := k
		for i := range c {
			c[i] = float64(digits % (order + 1))
			digits /= order + 1
		}
		b.coefficients = append(b.coefficients, c)
		// Higher frequencies get smaller step sizes.
		b.stepScales = append(b.stepScales, 1/math.Max(math.Sqrt(dot(c, c)), 1))
	}
	return b
}

func (b *fourierBasis) computeFeatures(observation []float64) []float64 {
	angles := make([]float64, len(observation))
	for i, x := range observation {
		angles[i] = math.Pi * (x - b.low[i]) / b.width[i]
	}
	features := make([]float64, len(b.coefficients))
	for k, c := range b.coefficients {
		features[k] = math.Cos(dot(c, angles))
	}
	return features
}

func dot(a, b []float64) (sum float64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}
