// Sarsa(λ) over a Fourier basis.
package main

import (
	"math"
	"math/rand"

	"rlwire"
)

const maxWeights = 65536

// sarsa is one run: Sutton & Barto (2018), section 12.7, with accumulating traces.
type sarsa struct {
	alpha, lambda, gamma, epsilon float64
	basis                         *fourierBasis
	random                        *rand.Rand
	weights, trace                [][]float64 // A row for each action.
	features                      []float64
	lastAction                    int
	isFrozen, hasDiverged         bool
}

func newSarsa(context rlwire.AgentContext) *sarsa {
	task, options := context.Task, context.Options
	order := options.GetInteger("order", 3, 1, 100)
	featureCount := math.Pow(float64(order+1), float64(len(task.Observations.Low)))
	if weightCount := float64(task.Actions.Count) * featureCount; weightCount > maxWeights {
		rlwire.Reject("order %d needs %g weights on this task, but the limit is %d.",
			order, weightCount, maxWeights)
	}
	basis := context.GetShared(func() any { return newFourierBasis(task.Observations, order) })
	s := &sarsa{
		alpha:   options.GetNumber("alpha", 0.002, 0, 1),
		lambda:  options.GetNumber("lambda", 0.9, 0, 1),
		gamma:   options.GetNumber("gamma", task.Discount, 0, 1),
		epsilon: options.GetNumber("epsilon", 0, 0, 1),
		basis:   basis.(*fourierBasis),
		random:  context.Random,
	}
	for a := 0; a < task.Actions.Count; a++ {
		s.weights = append(s.weights, make([]float64, int(featureCount)))
		s.trace = append(s.trace, make([]float64, int(featureCount)))
	}
	return s
}

func (s *sarsa) Start(observation rlwire.Value, allowed []int) rlwire.Value {
	for _, row := range s.trace {
		for k := range row {
			row[k] = 0
		}
	}
	s.features = s.basis.computeFeatures(observation.Numbers)
	s.lastAction = s.selectAction(allowed)
	return s.addToTrace()
}

func (s *sarsa) Step(reward float64, observation rlwire.Value, allowed []int) rlwire.Value {
	lastValue := s.computeValue(s.lastAction)
	s.features = s.basis.computeFeatures(observation.Numbers)
	s.lastAction = s.selectAction(allowed)
	s.update(reward + s.gamma*s.computeValue(s.lastAction) - lastValue)
	return s.addToTrace()
}

func (s *sarsa) End(reward float64) { s.update(reward - s.computeValue(s.lastAction)) }

func (s *sarsa) SetLearning(learning bool) { s.isFrozen = !learning }

func (s *sarsa) HasDiverged() bool { return s.hasDiverged }

func (s *sarsa) computeValue(action int) float64 { return dot(s.features, s.weights[action]) }

// selectAction selects an ε-greedy action, breaking ties at random.
func (s *sarsa) selectAction(allowed []int) int {
	if !s.isFrozen && s.random.Float64() < s.epsilon {
		return allowed[s.random.Intn(len(allowed))]
	}
	bestValue, bestAction, tieCount := math.Inf(-1), allowed[0], 0
	for _, action := range allowed {
		if value := s.computeValue(action); value > bestValue {
			bestValue, bestAction, tieCount = value, action, 1
		} else if value == bestValue {
			if tieCount++; s.random.Intn(tieCount) == 0 {
				bestAction = action
			}
		}
	}
	return bestAction
}

func (s *sarsa) update(tdError float64) {
	if s.isFrozen {
		return
	}
	s.hasDiverged = math.IsNaN(tdError) || math.IsInf(tdError, 0)
	stepSize, decay := s.alpha*tdError, s.gamma*s.lambda
	for a, trace := range s.trace {
		for k, stepScale := range s.basis.stepScales {
			s.weights[a][k] += stepSize * stepScale * trace[k]
			trace[k] *= decay
		}
	}
}

// addToTrace adds the features to the trace of the latest action, and returns that action.
func (s *sarsa) addToTrace() rlwire.Value {
	for k, feature := range s.features {
		s.trace[s.lastAction][k] += feature
	}
	return rlwire.Index(s.lastAction)
}

func main() {
	rlwire.ServeAgent(newSarsa, rlwire.Settings{
		Name: "go-sarsa", Version: "2", Observations: rlwire.KindBox, Actions: rlwire.KindDiscrete,
	})
}
